"""The one way in which fitted parts are kept for their next use."""

from collections.abc import Callable, Hashable
from functools import cached_property
from typing import Any


class Fits:
    """Fitted parts are fields, each fitted when it is first read. Assign one to use your own."""

    @cached_property
    def _shared(self) -> dict[Hashable, Any]:
        return {}

    def shared[Result](self, make: Callable[..., Result], *arguments: Hashable) -> Result:
        """`make(self, *arguments)`, computed once, for a part that is no field."""
        key = (make, *arguments)
        if key not in self._shared:
            self._shared[key] = make(self, *arguments)
        result: Result = self._shared[key]
        return result

    def has(self, name: str) -> bool:
        """Whether this field has been fitted, without fitting it."""
        return name in vars(self)

    def lend(self, other: Fits, *names: str) -> None:
        """Give `other` those of these fields that have been fitted."""
        vars(other).update({name: vars(self)[name] for name in names if self.has(name)})

    def close(self) -> None:
        """Free the fitted parts now. They refer back to this, so nothing else soon would."""
        for name in list(vars(self)):
            if isinstance(getattr(type(self), name, None), cached_property):
                delattr(self, name)
