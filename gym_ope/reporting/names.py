"""Users' names as text that is safe to show and fits a plot."""

from collections.abc import Iterable
from itertools import accumulate
from os.path import commonprefix
from typing import Any
from unicodedata import east_asian_width

from gym_ope.errors import printable


def breadth(text: str) -> float:
    """About how many small Latin letters would fill the same room."""
    return sum(2 if east_asian_width(c) in "WF" else 1.5 if c.isupper() else 1 for c in text)


def label(name: Any, room: int = 24) -> str:
    """A long name loses its middle, because paths and checkpoints differ at their ends."""
    if breadth(text := printable(name)) <= room:
        return text
    head = _start(text, room // 3)
    return f"{head}…{_start(text[::-1], room - 1 - breadth(head))[::-1]}"


def labels(names: Iterable[Any], room: int = 24) -> list[str]:
    """A name that would look like another once shortened starts where they differ."""
    texts = [printable(name) for name in names]
    alike: dict[str, list[str]] = {}
    for text in texts:
        alike.setdefault(label(text, room), []).append(text)

    def distinct(text: str) -> str:
        if len(others := set(alike[label(text, room)])) > 1:
            shared = commonprefix(list(others))  # noqa: RUF071 (names need not be paths)
            kept = len(_start(shared[::-1], 4))
            text = f"…{text[len(shared) - kept :]}"
        return label(text, room)

    return list(map(distinct, texts))


def _start(text: str, room: float) -> str:
    return text[: sum(used <= room for used in accumulate(map(breadth, text)))]
