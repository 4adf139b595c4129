"""Numba, with a cache that also works from a read-only install."""

import atexit
import shutil
import tempfile
from collections.abc import Callable
from typing import Any, cast

import numba


def compiled[Function: Callable[..., Any]](function: Function, **options: Any) -> Function:
    """`numba.njit` with its cache on.

    Numba caches beside the source, or else in the user's home, and refuses to start where neither
    can be written. The cache then lasts as long as the process.
    """
    compile_ = numba.njit(cache=True, nogil=True, **options)
    try:
        return cast(Function, compile_(function))
    except RuntimeError:
        folder = tempfile.mkdtemp(prefix="gym-ope-")
        atexit.register(shutil.rmtree, folder, ignore_errors=True)
        numba.config.CACHE_DIR = folder  # type: ignore[attr-defined]
        return cast(Function, compile_(function))
