"""Say how to install an optional dependency."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal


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
