"""Run a step for each of several samples on Dask: in this process, or on a cluster."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeAlias
from uuid import uuid4

import dask

from simvi_mo._utils.progress import logger
from simvi_mo.errors import InputError
from simvi_mo.version import __version__

#: Takes a step and its items, and gives the results in their order.
RunEach: TypeAlias = Callable[[Callable[[Any], Any], Sequence[Any]], list[Any]]

#: A scheduler that was started a moment ago answers within this many seconds.
_CONNECTING_SECONDS = 15
#: A step has threads of its own, and a second one beside it would double the memory of its process.
_ONE_STEP_AT_A_TIME = threading.Lock()


@contextmanager
def workers(address: str | None) -> Iterator[RunEach]:
    if address is None:
        yield partial(_run_each, "synchronous")
        return
    try:
        from distributed import Client, KilledWorker
    except ImportError as error:
        raise InputError("--scheduler needs Dask's client. Install it with: pip install 'simvi-mo[cluster]'") from error
    try:
        client = Client(address, timeout=_CONNECTING_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise InputError(
            f"No Dask scheduler answers at {address} ({error}). Give the address that `dask scheduler` prints, as in "
            "tcp://HOST:8786, or leave out --scheduler."
        ) from error
    with client:
        if not (n_workers := len(client.nthreads())):
            logger.warning("The scheduler has no workers yet. Waiting for them.")
        noun = "worker" if n_workers == 1 else "workers"
        logger.info("Connected to %s %s; progress shows at %s", n_workers, noun, client.dashboard_link)
        try:
            yield partial(_run_each, client)
        except KilledWorker as error:
            raise OSError(
                "One step ended several workers in turn, as too little memory does. Give each worker more, and run "
                "this command again."
            ) from error


def _run_each(scheduler: Any, step: Callable[[Any], Any], items: Sequence[Any]) -> list[Any]:
    # Items go in by `partial`, as Dask would take them apart in search of its own objects. It goes by the tasks' names.
    steps, run = (dask.delayed(partial(_run_one, __version__, step, item)) for item in items), uuid4().hex
    tasks = [each(dask_key_name=f"simvi_mo-{len(items) - at:06}-{run}") for at, each in enumerate(steps)]
    return list(dask.compute(*tasks, scheduler=scheduler))


def _run_one(version: str, step: Callable[[Any], Any], item: Any) -> Any:
    if version != __version__:
        raise InputError(f"A worker has simvi-mo {__version__}, and this command {version}. Use one environment.")
    with _ONE_STEP_AT_A_TIME:
        return step(item)
