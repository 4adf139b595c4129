"""The errors that users may want to catch. Every message names the cause and the remedy."""

from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from unicodedata import category

_JOINERS = "\u200c\u200d"  # Persian, Indic scripts and emoji are spelled with them.


def printable(name: object) -> str:
    """`name`, with control and direction characters spelled out."""
    return "".join(
        c if c.isprintable() or c in _JOINERS or category(c) == "Zs" else ascii(c)[1:-1]
        for c in str(name)
    )


def printable_lines(text: str) -> str:
    return "\n".join(map(printable, text.split("\n")))


class _InputError(ValueError):
    def __str__(self) -> str:
        return printable_lines(super().__str__())  # it may quote names from a file


class LogError(_InputError):
    """A log, or the data it is being built from, is malformed."""


class PolicyError(_InputError):
    """A policy is malformed, or does not fit the env or the log."""


class UnknownProbabilitiesError(PolicyError):
    """The policy can be sampled, but the probability of a given action is not known."""


@contextmanager
def blaming(name: Hashable) -> Iterator[None]:
    """Put the policy's name before its errors."""
    try:
        yield
    except PolicyError as error:
        if not str(error).startswith(f"{name} is "):
            error.args = (f"{name}: {error}",)
        raise
