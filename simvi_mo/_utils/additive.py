"""The scale on which the signals of two cells add up."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from simvi_mo._utils.products import at_least, expm1, log1p
from simvi_mo.errors import PluginError

_LINKS: dict[str, tuple[Callable[[np.ndarray], np.ndarray], Callable[[np.ndarray], np.ndarray]]] = {
    "identity": (np.positive, np.positive),
    "log1p": (lambda levels: log1p(at_least(levels, 0)), expm1),
    "arcsinh": (np.arcsinh, np.sinh),
}


@dataclass(frozen=True, eq=False)
class AdditiveScale:
    """Says that ``outcome = link(level) - offset``, where a level is a count or an intensity over `size`.

    Each feature's levels may also be multiplied by a constant of its own.

    Parameters
    ----------
    link
        ``"log1p"``, ``"arcsinh"`` or ``"identity"``.
    size
        What each cell's counts were divided by, such as its total. None if they were not.
    offset
        What was subtracted from all of each cell's features. None if nothing was.

    Examples
    --------
    >>> scale = smo.plugin.AdditiveScale("log1p", size=smo.plugin.row_totals(mdata["rna"].X))
    """

    link: Literal["identity", "log1p", "arcsinh"]
    size: np.ndarray | None = None
    offset: np.ndarray | None = None

    def __post_init__(self) -> None:
        if self.link not in _LINKS:
            raise PluginError(f"link={self.link!r} is unknown. Use one of {list(_LINKS)}.")

    def __getitem__(self, rows: np.ndarray) -> "AdditiveScale":
        size, offset = (None if values is None else values[rows] for values in (self.size, self.offset))
        return replace(self, size=size, offset=offset)

    def levels(self, outcome: np.ndarray) -> np.ndarray:
        return _LINKS[self.link][1](outcome if self.offset is None else outcome + self.offset[:, None])

    def linked(self, levels: np.ndarray) -> np.ndarray:
        return _LINKS[self.link][0](levels)
