"""Each driver's effect on each feature in each cell type: how it is kept, tabulated and used to predict."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace

import numpy as np
import pandas as pd
from scipy import special

from simvi_mo._utils.multiple_testing import adjust_pvalues
from simvi_mo.effects.cell_type import Residuals
from simvi_mo.effects.cohort import Cohort
from simvi_mo.effects.driver_regression import DriverRegression
from simvi_mo.effects.exposures import SHAPES, SHARE_FORMS
from simvi_mo.effects.patterns import EVEN_ODDS, MAX_FITTED_P

UNEXPLAINED = "unexplained"
#: The chance that a response to something else is put down to any of a type's neighbours.
NAMING_LEVEL = 0.01
#: Among many cells, a neighbour can have a clear effect and still be a trifle beside the response as a whole.
NAMING_SHARE = 0.1


@dataclass
class Drivers:
    """A *pair* is a cell type and a driver that its cells meet."""

    names: list[str]
    #: Tested cells × the user's exposures; None if the drivers are the neighbours' types.
    exposures: np.ndarray | None
    #: By pair: the codes of its type and driver, and the residual degrees of freedom.
    cell_type: np.ndarray
    driver: np.ndarray
    degrees: np.ndarray
    #: Pairs × forms: the range of the exposure, and `DriverRegression.multiplicity`.
    low: np.ndarray
    high: np.ndarray
    multiplicity: np.ndarray
    #: Pairs × features, as in `DriverFits`, in units of each feature's scale and NaN where untested.
    form: np.ndarray
    effect: np.ndarray
    error: np.ndarray
    log_pval: np.ndarray
    partial_r2: np.ndarray

    @classmethod
    def of(cls, cohort: Cohort, regressions: Sequence[DriverRegression | None], fits: dict[str, np.ndarray]) -> Drivers:
        """`fits` stacks what `fit_drivers` gave for each type."""
        problem = cohort.problem
        pairs = [
            (code, driver, each.degrees, each.low[at], each.high[at], each.multiplicity[at])
            for code, each in enumerate(regressions)
            if each
            for at, driver in enumerate(each.drivers)
        ]
        codes = np.array([pair[:3] for pair in pairs], int).reshape(-1, 3).T
        by_form = np.array([pair[3:] for pair in pairs]).swapaxes(0, 1) if pairs else np.zeros((3, 0, 0))
        exposures = problem.exposures.values[cohort.tested] if problem.exposures else None
        return cls(problem.driver_names, exposures, *codes, *by_form, **fits)

    def table(
        self, columns: np.ndarray, features: pd.Index, scale: np.ndarray, types: pd.Index, level: float
    ) -> pd.DataFrame:
        """Give a row for each tested pair of each feature in `columns`."""
        pvalues = np.exp(self.log_pval, dtype=np.float64)
        at, pair = np.nonzero(np.isfinite(pvalues[:, columns]).T)
        where = pair, columns[at]
        form, r2 = self.form[where], self.partial_r2[where].astype(np.float64)
        effect, error = self.effect[where] * scale[where[1]], self.error[where] * scale[where[1]]
        cohens_f2 = r2 / (1 - r2)
        # As wide as it takes to hold for every form at once, since the data chose one.
        quantiles = special.stdtrit(self.degrees[:, None], (1 + level ** (1 / self.multiplicity.clip(1))) / 2)
        margin = quantiles[pair, form] * error
        table = {
            "feature": features[where[1]],
            "cell_type": types[self.cell_type[pair]],
            "driver": np.array(self.names, object)[self.driver[pair]],
            "effect": effect,
            "lower": effect - margin,
            "upper": effect + margin,
            "pval": pvalues[where],
            "qval": adjust_pvalues(pvalues)[where],
            "robustness": (np.sqrt(cohens_f2**2 + 4 * cohens_f2) - cohens_f2) / 2,
            "exposure_low": self.low[pair, form],
            "exposure_high": self.high[pair, form],
        }
        if self.exposures is None:
            return pd.DataFrame(table | {"n_neighbours": np.array([reach for reach, _ in SHARE_FORMS])[form]})
        return pd.DataFrame(table | {"shape": np.array(SHAPES, object)[form]})

    def only(self, pairs: np.ndarray) -> Drivers:
        return replace(self, **{each.name: getattr(self, each.name)[pairs] for each in fields(self)[2:]})

    def named(self, responds: np.ndarray, r2_spatial: np.ndarray) -> dict[str, np.ndarray]:
        """Give each response's clearest driver and its direction. All arrays are types × features."""
        driver, direction = np.full(responds.shape, -1), np.full(responds.shape, -1)
        for code in np.unique(self.cell_type):
            pairs = np.flatnonzero(self.cell_type == code)
            log_pval = np.nan_to_num(self.log_pval[pairs])
            # A response to the user's exposures has no other explanation to beat.
            if self.exposures is None:
                log_pval *= log_pval < np.log(NAMING_LEVEL / len(pairs))
                log_pval *= self.partial_r2[pairs] > NAMING_SHARE * r2_spatial[code]
            best, clear = (pairs[log_pval.argmin(0)], np.arange(responds.shape[1])), log_pval.min(0) < 0
            turns = (self.form[best] == SHAPES.index("peak")) & (self.exposures is not None)
            driver[code] = np.where(clear & responds[code], self.driver[best[0]], -1)
            direction[code] = np.where(driver[code] < 0, -1, (self.effect[best] < 0) + 2 * turns)
        names, directions = np.array([*self.names, UNEXPLAINED], object), ["up", "down", "peak", "dip", ""]
        return {"driver": names[driver], "direction": np.array(directions, object)[direction]}


def fit_drivers(regression: DriverRegression | None, residuals: Residuals, tested: np.ndarray) -> dict[str, np.ndarray]:
    """Give one type's rows of the arrays that `Drivers` has by pair and feature, and of ``shared_error``."""
    shape = len(regression.drivers) if regression else 0, len(tested)
    kept = {
        name: np.full(shape, np.nan, np.float32)
        for name in ("effect", "error", "shared_error", "log_pval", "partial_r2")
    }
    kept["form"] = np.zeros(shape, np.int8)
    if regression and tested.any():
        fits = regression(residuals if tested.all() else residuals.of(np.flatnonzero(tested)))
        for name, values in kept.items():
            values[:, tested] = getattr(fits, name)
    return kept


def shrunk(effect: np.ndarray, log_pval: np.ndarray) -> np.ndarray:
    """Weigh effects as patterns are, so that those which chance explains predict nothing."""
    pval = np.exp(log_pval)
    return np.where(pval < MAX_FITTED_P, effect / (1 + pval / EVEN_ODDS), 0)
