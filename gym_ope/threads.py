"""Threads go only to large networks. Idle ones spin, and slow down the many small steps."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import lru_cache
from typing import Any

# What undoes the limits, and torch's own number of threads once that is known.
_scope: ContextVar[tuple[ExitStack, list[int]] | None] = ContextVar("threads", default=None)


@contextmanager
def thrifty_threads() -> Iterator[None]:
    """BLAS has one thread within this, and torch what `torch_threads` asks for."""
    if _scope.get() is not None:
        yield
        return
    with ExitStack() as stack:
        stack.enter_context(_controller(len(sys.modules)).limit(limits=1, user_api="blas"))
        stack.callback(_scope.reset, _scope.set((stack, [])))
        yield


def torch_threads(*, all_cores: bool) -> None:
    import torch

    if (scope := _scope.get()) is None:
        return
    stack, own = scope
    if not own:
        own.append(torch.get_num_threads())
        stack.callback(torch.set_num_threads, own[0])
    if (wanted := own[0] if all_cores else 1) != torch.get_num_threads():
        torch.set_num_threads(wanted)


@lru_cache(maxsize=1)
def _controller(n_modules: int) -> Any:
    """Finding the libraries is slow, so it is done again only after an import."""
    import scipy.linalg  # noqa: F401  (It has a BLAS of its own.)
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController()
