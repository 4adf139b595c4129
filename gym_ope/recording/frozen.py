"""Single observations and actions kept as bytes.

Bytes are safe from an env that reuses its arrays, and several times quicker than small arrays to
make, compare and join.
"""

import struct
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from gym_ope.batches import Array, Batch, Space
from gym_ope.errors import LogError


def freezer(space: Space) -> Callable[[Any], Any]:
    """A function from an element of `space` to its bytes, or to a dict of its parts' bytes."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        freezers = {key: freezer(part) for key, part in _parts(space).items()}
        return lambda element: {key: freeze(element[key]) for key, freeze in freezers.items()}
    dtype, as_array = np.dtype(space.dtype), np.asarray

    def freeze_array(element: Any) -> bytes:
        return as_array(element, dtype).tobytes()

    if not isinstance(space, spaces.Discrete):
        return freeze_array
    pack = struct.Struct(dtype.char).pack

    def freeze_integer(element: Any) -> bytes:
        try:
            return pack(element)
        except (TypeError, struct.error):  # such as an array of one element
            return freeze_array(element)

    return freeze_integer


def thaw(frozen: Sequence[Any], space: Space) -> Batch:
    """The batch of these frozen elements."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        parts = {k: thaw([one[k] for one in frozen], part) for k, part in _parts(space).items()}
        return parts if isinstance(space, spaces.Dict) else tuple(parts.values())
    try:
        values = np.frombuffer(bytearray().join(frozen), space.dtype)
        return values.reshape(len(frozen), *(space.shape or ()))
    except ValueError:
        raise LogError(f"A recorded value does not fit {space}. Correct the env's space.") from None


def thaw_optional(frozen: Sequence[bytes | None], filler: Any) -> Array | None:
    """Flat rows of the type of `filler`, which stands in for None. None if all of them are."""
    example = next(filter(None, frozen), None)
    if example is None:
        return None
    one = np.array(filler)
    blank = one.tobytes() * (len(example) // one.itemsize)
    rows: Any = frozen if all(frozen) else [row or blank for row in frozen]
    return np.frombuffer(bytearray().join(rows), one.dtype).reshape(len(frozen), -1)


def _parts(space: Any) -> dict[Any, Space]:
    return dict(space.spaces if isinstance(space, spaces.Dict) else enumerate(space.spaces))
