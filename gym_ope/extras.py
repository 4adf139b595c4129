"""Say what to do where another library is missing, or has changed."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Literal


@contextmanager
def needs_extra(extra: Literal["sb3", "minari"], purpose: str) -> Iterator[None]:
    """Around the imports that `purpose` needs, such as "Loading an agent"."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f'{purpose} needs the {extra} extra ({error}). Run: pip install "gym-ope[{extra}]"',
            name=error.name,
        ) from error


def private(owner: object, name: str) -> Any:
    """An attribute of another library's object, for which that library has no public way."""
    try:
        return getattr(owner, name)
    except AttributeError:
        kind = type(owner)
        own, home = getattr(owner, "__name__", kind.__name__), getattr(owner, "__package__", None)
        raise RuntimeError(
            f"gym-ope reads {own}.{name}, which this version of {home or kind.__module__} "
            "lacks. Upgrade gym-ope, or install an earlier version of that library."
        ) from None
