"""The log, and its readers and writers."""

from gym_ope.data.dataset import Dataset, load, load_parts
from gym_ope.data.layout import Column, Layout
from gym_ope.data.storage import LogWriter

__all__ = ["Column", "Dataset", "Layout", "LogWriter", "load", "load_parts"]
