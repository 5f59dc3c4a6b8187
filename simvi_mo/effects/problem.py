"""What the engine is asked."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

import numpy as np
import pandas as pd

from simvi_mo.effects.design import Method
from simvi_mo.effects.outcome import Outcome
from simvi_mo.effects.predictors import Predictors
from simvi_mo.effects.regression import MIN_CELLS
from simvi_mo.errors import InputError

Mode = Literal["shrunk", "joint", "individual"]


@dataclass
class Problem:
    """One estimation. The arrays have a row for each of `cells`."""

    cells: pd.Index
    outcome: Outcome
    predictors: Predictors
    #: Marks the cells whose surroundings and intrinsic state are known.
    placed: np.ndarray
    #: Where archetypes are found, and the clusters against which positivity is judged.
    spatial: np.ndarray
    cluster: np.ndarray
    #: For a treatment learned from these cells, the variance inflation of each learned direction; they come first.
    inflation: np.ndarray | None
    #: The same cells with wider strata and a held-out treatment, where an effect must show as well.
    stricter: Predictors | None = None

    @property
    def n_leading(self) -> int:
        return self.predictors.treatment.shape[1] if self.inflation is None else len(self.inflation)

    @property
    def inflation_by_direction(self) -> np.ndarray:
        learned = np.zeros(0) if self.inflation is None else self.inflation
        return np.append(learned, np.ones(self.predictors.treatment.shape[1] - len(learned)))[:, None]

    @property
    def method(self) -> Method:
        """A learned intrinsic embedding comes from the outcomes, so adjusting for it can invent effects."""
        return Method(adjust_intrinsic=self.inflation is None)

    def usable_rows(self, allowed: np.ndarray | bool = True) -> np.ndarray:
        rows = np.flatnonzero(self.placed & self.outcome.measured & allowed)
        if len(rows) < MIN_CELLS:
            raise InputError(f"Only {len(rows)} cells have both an outcome and neighbours. Give {MIN_CELLS} or more.")
        return rows
