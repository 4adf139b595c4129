"""Where work runs: in joblib's workers if the user asks, and on threads only for large networks.

Idle threads spin, and slow down the many small steps.
"""

import sys
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import lru_cache
from typing import Any

from joblib import Parallel, delayed, effective_n_jobs
from joblib.parallel import MultiprocessingBackend, get_active_backend

_n_jobs: ContextVar[int | None] = ContextVar("n_jobs", default=1)
# What undoes the limits, and torch's own number of threads once that is known.
_scope: ContextVar[tuple[ExitStack, list[int]] | None] = ContextVar("threads", default=None)


@contextmanager
def workers(n_jobs: int | None) -> Iterator[None]:
    """Within this, `spread` has so many workers, counted as joblib does."""
    token = _n_jobs.set(n_jobs)
    try:
        yield
    finally:
        _n_jobs.reset(token)


def count_workers() -> int:
    return int(effective_n_jobs(_n_jobs.get()))


def spread[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item]
) -> Iterator[Result]:
    """`map`, over the `workers`. Each holds BLAS to one thread, so no result depends on them."""
    if count_workers() == 1:
        return map(function, items)
    # joblib takes a worker's import of torch for a leak, and replaces that worker between tasks.
    warnings.filterwarnings("ignore", "A worker stopped while some jobs", module="joblib")
    tasks = (delayed(_alone)(function, item) for item in items)
    results: Iterable[Result] = pool(_n_jobs.get(), max_nbytes=None, batch_size=1)(tasks)
    return iter(results)


def pool(n_jobs: int | None, **options: Any) -> Parallel:
    """Workers of the backend in force, whose results come in order and as early as it allows.

    The multiprocessing backend cannot send closures, and its forks can hang in torch's threads.
    So loky's processes, which joblib uses by default, do its work.
    """
    backend = get_active_backend()[0]
    if isinstance(backend, MultiprocessingBackend):
        return Parallel(effective_n_jobs(n_jobs), "loky", "generator", **options)
    streams = getattr(backend, "supports_return_generator", False)
    return Parallel(n_jobs, return_as="generator" if streams else "list", **options)


def _alone[Item, Result](function: Callable[[Item], Result], item: Item) -> Result:
    with workers(1), thrifty_threads():
        return function(item)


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
