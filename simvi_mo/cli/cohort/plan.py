"""Which samples are analysed together, and what all must have in common. It is kept for a run that resumes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from simvi_mo._utils.schema import Codec, Field, Schema
from simvi_mo.fitting.annotation import WholeCohort
from simvi_mo.io.joining import Contents, Panel

#: The most that is joined for the fit, or in one bundle: about 2 GB to work on. The fit's stages learn from fewer.
MAX_CELLS, MAX_VALUES = 150_000, 80_000_000
#: With fewer cells in the fit, a sample's batch effect would be mostly noise.
_LEAST_DRAWN = 128


@dataclass(frozen=True, eq=False)
class CohortPlan:
    panel: Panel
    #: The numbers of each bundle's samples, and each sample's cells.
    bundles: list[list[int]]
    n_cells: list[int]
    whole: WholeCohort
    #: Of `learn_niches`.
    regions: np.ndarray
    n_fitted: int

    def suffix(self, bundle: int) -> str:
        """Give what sets the files of one bundle apart."""
        return f".{bundle + 1:03}" if len(self.bundles) > 1 else ""


def pack(samples: Sequence[Contents], panel: Panel) -> list[list[int]]:
    """Bundle consecutive samples up to the bounds, as small sections gain from one model of noise and spill-over."""
    bundles: list[list[int]] = [[]]
    for number in range(len(samples)):
        own = [samples[at] for at in (*bundles[-1], number)]
        n_values = sum(each.n_stored for each in own) + panel.n_unmeasured(*own, among_themselves=True)
        if bundles[-1] and (sum(each.n_cells for each in own) > MAX_CELLS or n_values > MAX_VALUES):
            bundles.append([])
        bundles[-1].append(number)
    return bundles


def quotas(samples: Sequence[Contents]) -> list[int]:
    """Give the number of cells that each sample lends to the fit: the same share of all."""
    share = min(MAX_CELLS / sum(each.n_cells for each in samples), MAX_VALUES / sum(each.n_stored for each in samples))
    return [min(max(round(share * each.n_cells), _LEAST_DRAWN), each.n_cells) for each in samples]


_PANEL = Codec(
    lambda panel: [(key, list(own.index), own.to_numpy()) for key, own in panel.shared.items()],
    lambda stored: Panel({key: pd.Series(shared, pd.Index(names, dtype=object)) for key, names, shared in stored}),
)
PLAN = Schema(
    CohortPlan, Field("panel", _PANEL), "bundles", "n_cells",
    Field("whole", Schema(WholeCohort, "n_cells", "joined_groups", "widened")), "regions", "n_fitted",
)  # fmt: skip
