"""Devices, processes and torch's global state. Each process trains on its own batches, and gradients are averaged."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist

from simvi_mo.errors import InputError


def rank_and_size() -> tuple[int, int]:
    return (dist.get_rank(), dist.get_world_size()) if dist.is_available() and dist.is_initialized() else (0, 1)


def pick_device(device: str | torch.device) -> torch.device:
    if device == "auto":
        return torch.device(f"cuda:{os.environ.get('LOCAL_RANK', 0)}" if torch.cuda.is_available() else "cpu")
    try:
        chosen = torch.device(device)
    except RuntimeError as error:
        raise InputError(f"device={device!r} is unknown. Use 'auto', 'cpu' or 'cuda'.") from error
    if chosen.type not in ("cpu", "cuda") or (chosen.type == "cuda" and not torch.cuda.is_available()):
        raise InputError(f"device={device!r} is not available. Use device='cpu', or a CUDA build of torch and a GPU.")
    return chosen


@contextmanager
def process_group() -> Iterator[int]:
    """Join the other processes if torchrun started this one, and yield its rank."""
    if "WORLD_SIZE" not in os.environ or "RANK" not in os.environ:
        yield 0
        return
    dist.init_process_group()
    try:
        yield dist.get_rank()
    finally:
        dist.destroy_process_group()


def average_over_processes(values: torch.Tensor) -> torch.Tensor:
    if (size := rank_and_size()[1]) > 1:
        dist.all_reduce(values)
        values /= size
    return values


@contextmanager
def plain_torch() -> Iterator[None]:
    """Work in float32 and outside inference mode whatever the caller has set, and put that back afterwards."""
    before = torch.get_default_dtype()
    torch.set_default_dtype(torch.float32)
    try:
        with torch.inference_mode(False):
            yield
    finally:
        torch.set_default_dtype(before)


@contextmanager
def private_randomness(seed: int, device: torch.device) -> Iterator[None]:
    """Seed torch's generators, which plugins' modules use too, and put the caller's state back afterwards."""
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        torch.default_generator.manual_seed(seed)
        if device.type == "cuda":
            with torch.cuda.device(device):
                torch.cuda.manual_seed(seed)
        yield
