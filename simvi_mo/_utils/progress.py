"""Progress bars and the package's logger."""

import logging
from collections.abc import Iterable
from typing import Any

from tqdm.auto import tqdm

logger = logging.getLogger("simvi_mo")


def progress(steps: Iterable[Any] | None, label: str, *, show: bool = True, total: int | None = None) -> tqdm:
    """Wrap `steps` in a bar that appears only once they take a while."""
    return tqdm(steps, desc=label, total=total, delay=2, mininterval=1, leave=False, disable=not show)
