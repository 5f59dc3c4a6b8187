"""Keep the caller's torch settings out of our work, and ours out of theirs."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch


@contextmanager
def plain_torch() -> Iterator[None]:
    """Make float32 tensors on the CPU, outside inference mode and autocast, and put the caller's settings back."""
    before = torch.get_default_dtype()
    torch.set_default_dtype(torch.float32)
    # A device context slows every torch call, so it is entered only to undo another.
    on_cpu = nullcontext() if torch.get_default_device().type == "cpu" else torch.device("cpu")
    try:
        with (
            on_cpu,
            torch.inference_mode(False),
            torch.autocast("cpu", enabled=False),
            torch.autocast("cuda", enabled=False) if torch.cuda.is_available() else nullcontext(),
        ):
            yield
    finally:
        torch.set_default_dtype(before)


@contextmanager
def torch_threads_kept() -> Iterator[None]:
    """For code with numba's parallel loops. Their first run resets the number of OpenMP threads, which torch shares."""
    before = torch.get_num_threads()
    try:
        yield
    finally:
        torch.set_num_threads(before)
