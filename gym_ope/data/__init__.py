"""The log, and its readers and writers."""

from gym_ope.data.dataset import Dataset
from gym_ope.data.layout import Column, Layout
from gym_ope.data.storage import LogWriter, load, load_parts

__all__ = ["Column", "Dataset", "Layout", "LogWriter", "load", "load_parts"]
