"""How many threads to use, and compiled loops that run in them."""

import os
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, Generic, TypeVar

import psutil
from threadpoolctl import threadpool_limits

Item = TypeVar("Item")
Result = TypeVar("Result")
_this_thread = threading.local()
#: Rows differ in cost, so each thread takes several pieces.
_PIECES_PER_THREAD = 8


def n_cores() -> int:
    """Count the cores that this process may use. As for torch, OMP_NUM_THREADS overrides it."""
    allowed = len(psutil.Process().cpu_affinity()) if hasattr(psutil.Process, "cpu_affinity") else os.cpu_count()
    return int(os.environ.get("OMP_NUM_THREADS", "").partition(",")[0] or 0) or allowed or 1


@contextmanager
def serial_blas() -> Iterator[None]:
    """Keep NumPy's BLAS to one thread. Its idle threads spin, on the cores that ours and torch's need."""
    with threadpool_limits(1, "blas"):
        yield


def in_threads(
    work: Callable[[Item], Result], items: Iterable[Item], *, ahead: int = 2, most: int | None = None
) -> Iterator[Result]:
    """Yield the results in order, while up to `most` threads each work `ahead` by so many items.

    Within such a thread, this function and torch start no further ones.
    """
    items = list(items)
    n_threads = min(n_cores(), len(items), most or len(items))
    if n_threads < 2 or getattr(_this_thread, "pooled", False):
        yield from map(work, items)
        return
    torch, pending = sys.modules.get("torch"), deque[Future[Result]]()
    torch_threads = torch.get_num_threads() if torch else 1
    pool = ThreadPoolExecutor(n_threads, initializer=_join_pool)
    try:
        for item in items:
            pending.append(pool.submit(work, item))
            if len(pending) > ahead * n_threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
        if torch:
            torch.set_num_threads(torch_threads)  # the number that later threads start with


def all_in_threads(work: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
    """For results that are all kept, so that no thread need wait for a slow one."""
    return list(in_threads(work, items, ahead=sys.maxsize))


class cached(Generic[Result]):
    """A property that is computed once. In Python 3.11, functools' makes all instances wait for one lock."""

    def __init__(self, compute: Callable[[Any], Result]) -> None:
        self._compute, self.__doc__ = compute, compute.__doc__

    def __get__(self, instance: Any, owner: type | None = None) -> Result:
        if instance is None:
            return self  # type: ignore[return-value]
        return instance.__dict__.setdefault(self._compute.__name__, self._compute(instance))


def _join_pool() -> None:
    _this_thread.pooled = True
    if torch := sys.modules.get("torch"):
        torch.get_num_threads()  # a thread's first call sets its number, and would undo the next line
        torch.set_num_threads(1)


def compiled_over_rows(loop: Callable[..., None]) -> Callable[..., None]:
    """Compile ``loop(first, stop, *arguments)``. The result takes the number of rows in place of the first two.

    numba's own parallel loops would reset the number of OpenMP threads, which torch shares.
    """
    import numba

    try:
        compiled = numba.njit(loop, nogil=True, cache=True)
    except RuntimeError:  # neither the installation nor the home folder can be written
        compiled = numba.njit(loop, nogil=True)

    def run(n_rows: int, *arguments: object) -> None:
        size = n_rows // (_PIECES_PER_THREAD * n_cores()) + 1
        all_in_threads(lambda first: compiled(first, min(first + size, n_rows), *arguments), range(0, n_rows, size))

    return run
