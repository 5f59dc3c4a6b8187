"""What a cell may respond to, as columns of a regression: its neighbours' types, or quantities that the user gives."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from scipy.stats import rankdata

from simvi_mo._utils.arrays import column_dots
from simvi_mo.data.graph import SHELLS
from simvi_mo.effects.bases import type_shares
from simvi_mo.effects.nuisance import Nuisance, orthonormal

#: An effect is the change between these quantiles of the exposure, which leaves out a type's few odd cells.
RANGE = (0.05, 0.95)
#: With fewer cells away from an exposure's commonest value, a slope rests on single cells.
MIN_EXPOSED = 10
#: Cells of a type are said to meet some surroundings if this many do, so that a few mislabelled ones do not count.
MIN_MEETING = 5
#: The forms in which a neighbour type's share is tried: among how many neighbours, and to which power.
SHARE_FORMS = tuple((reach, power) for reach in SHELLS for power in (0.5, 1))
#: The forms of a given exposure. All but the first go by ranks, and so hold for any unit or transform.
SHAPES = ("linear", "rank", "early", "late", "peak")
#: Their prior odds: a steady trend is commonest, and then a response that fades with distance.
SHAPE_ODDS = (3, 3, 2, 1, 1)
#: An early or late response falls to 1/e within this share of the cells, as one near a border does.
_DECAY = 0.15


@dataclass(frozen=True, eq=False)
class Exposures:
    """The user's own, with a row per cell."""

    names: list[str]
    values: np.ndarray
    #: By column: a property of the cell itself that is a factor of the exposure, as its receptor is of a pair's.
    own_factors: dict[int, np.ndarray] = field(default_factory=dict)

    def own_columns(self, number: int, rows: np.ndarray) -> np.ndarray:
        """Give what one exposure must be adjusted for in these cells: a curve of its own factor, if it has one."""
        if number not in self.own_factors:
            return np.zeros((len(rows), 0), np.float32)
        own = np.nan_to_num(self.own_factors[number][rows])
        return np.column_stack([own > 0, np.sqrt(own), own]).astype(np.float32)


@dataclass(frozen=True, eq=False)
class Terms:
    """The drivers that one type's cells meet, each in several forms."""

    #: Their numbers among all drivers.
    drivers: np.ndarray
    #: Cells × drivers × forms, each rising by 1 from `low` to `high`. A form that these cells do not allow is all 0.
    values: np.ndarray
    #: Drivers × forms, in the exposure's unit.
    low: np.ndarray
    high: np.ndarray
    #: By form.
    odds: np.ndarray
    #: The driver that is these cells' own type, if any.
    own_type: int = -1
    #: By driver: see `Exposures.own_columns`.
    own_columns: dict[int, np.ndarray] = field(default_factory=dict)

    @classmethod
    def met(
        cls, values: np.ndarray, low: np.ndarray, high: np.ndarray, odds: Sequence[int], own_type: int = -1
    ) -> Terms:
        drivers = np.flatnonzero(values.any((0, 2)))
        return cls(drivers, values[:, drivers], low[drivers], high[drivers], np.array(odds), own_type)

    def adjusted(self, nuisance: Nuisance) -> np.ndarray:
        """Give cells × terms without the nuisance, and 0 for a term of which it leaves only rounding error."""
        raw = self.values.reshape(len(self.values), -1)
        columns = nuisance.projected(raw)
        for driver, own in zip(self.drivers, np.hsplit(columns, len(self.drivers) or 1), strict=False):
            if driver in self.own_columns:
                axes = orthonormal(nuisance.projected(self.own_columns[driver]))
                own -= axes @ (axes.T @ own)
        columns *= column_dots(columns, columns) > 1e-4 * len(raw) * raw.var(0) + 1e-6
        return columns


def neighbour_terms(neighbour_types: np.ndarray, n_types: int, own_type: int) -> Terms:
    """Give each type's share among the neighbours, from cells × neighbours with -1 for none."""
    values = np.zeros((len(neighbour_types), n_types, len(SHARE_FORMS)), np.float32)
    low, high = np.zeros((2, *values.shape[1:]))
    for reach in SHELLS:
        shares = type_shares(neighbour_types[:, :reach], n_types)
        ends = np.array([own[_ends(own)] for own in shares.T]).T
        for form in (at for at, (own, _) in enumerate(SHARE_FORMS) if own == reach):
            low[:, form], high[:, form] = ends
            values[:, :, form] = share_dose(shares, low[:, form], high[:, form], SHARE_FORMS[form][1])
    return Terms.met(values, low, high, [1] * len(SHARE_FORMS), own_type)


def share_dose(shares: np.ndarray, low: np.ndarray, high: np.ndarray, power: float) -> np.ndarray:
    """Give shares in units of their range."""
    return shares**power / np.where(high > low, high**power - low**power, np.inf).astype(np.float32)


def exposure_terms(exposures: Exposures, rows: np.ndarray) -> Terms:
    """Give each exposure of these cells in every one of the `SHAPES`."""
    values = np.zeros((len(rows), len(exposures.names), len(SHAPES)), np.float32)
    low, high = np.zeros((2, *values.shape[1:]))
    for at, given in enumerate(exposures.values[rows].T):
        first, last = _ends(given)
        rank = (rankdata(given) - 0.5) / len(given)
        forms = [given - given[first], rank, np.exp(-rank / _DECAY), np.exp((rank - 1) / _DECAY), (rank - 0.5) ** 2]
        # A peak goes from the low end to the median. Two values have only one shape, and need no choice among them.
        stops = [last, last, last, last, np.abs(rank - 0.5).argmin()]
        for form in range(len(SHAPES) if len(np.unique(given)) > 2 else 1):
            if first != last and abs(step := forms[form][stops[form]] - forms[form][first]) > 0:
                values[:, at, form] = forms[form] / step
                low[at, form], high[at, form] = given[first], given[stops[form]]
    factors = {at: exposures.own_columns(at, rows) for at in exposures.own_factors}
    return replace(Terms.met(values, low, high, SHAPE_ODDS), own_columns=factors)


def _ends(exposure: np.ndarray) -> list[int]:
    """Give a cell at each end of the `RANGE`, or one cell twice if too few differ from the rest."""
    ordered, size = np.sort(exposure), len(exposure)
    first, last = np.rint(np.multiply(RANGE, size - 1)).astype(int)
    start, stop = (np.searchsorted(ordered, ordered[size // 2], side) for side in ("left", "right"))
    if size - (stop - start) < MIN_EXPOSED:
        return [0, 0]
    if ordered[first] == ordered[last]:
        # Most cells share one value, so the range goes from it to the middle of the others.
        first, last = (first, (stop + size) // 2) if size - stop >= start else (start // 2, last)
    return [int(np.argmax(exposure == ordered[end])) for end in (first, last)]
