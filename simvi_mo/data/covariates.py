"""Read the obs columns and obsm slots that an analysis adjusts for, each as labels or as numbers."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from simvi_mo._utils.arrays import indicator
from simvi_mo._utils.lookup import as_list
from simvi_mo.data import access
from simvi_mo.errors import InputError

#: Whole numbers with at most this many values are taken for labels, which also covers any trend in them.
MAX_NUMBERED_LEVELS = 30


@dataclass(frozen=True, eq=False)
class Labels:
    #: By cell, with -1 for unknown.
    codes: np.ndarray
    #: Whether they were given as whole numbers, which the user may have meant as a quantity.
    numbered: bool = False

    def columns(self) -> np.ndarray:
        """Give an indicator for each label, NaN for a cell without one."""
        return np.where(self.codes[:, None] >= 0, indicator(self.codes).toarray(), np.nan)


@dataclass(frozen=True, eq=False)
class Numbers:
    #: Cells × columns, with NaN for unknown.
    values: np.ndarray

    def columns(self) -> np.ndarray:
        """Give them centred, which keeps a large offset from costing precision."""
        known = np.isfinite(self.values)
        return self.values - np.where(known, self.values, 0).sum(0) / np.maximum(known.sum(0), 1)


def read_covariates(data: access.Data, names: Any, max_levels: float) -> dict[str, Labels | Numbers]:
    """Read one name, several or None. A column with over `max_levels` labels is refused."""
    covariates: dict[str, Labels | Numbers] = {}
    for name in [] if names is None else as_list(names):
        if not isinstance(name, str):
            raise InputError("covariates are names of obs columns or obsm slots. Store the values there first.")
        if name not in access.obs_keys(data) and access.has_obsm(data, name):
            covariates[name] = Numbers(access.obsm_values(data, name))
            continue
        column = access.obs_column(data, name)
        numeric = column.dtype.kind in "iuf"
        if numeric and (column.nunique() > MAX_NUMBERED_LEVELS or (column.dropna() % 1).any()):
            covariates[name] = Numbers(column.to_numpy(np.float64, na_value=np.nan)[:, None])
            continue
        labels = access.categories(data, name)
        if len(labels.categories) > max(max_levels, MAX_NUMBERED_LEVELS):
            raise InputError(
                f"obs[{name!r}] has {len(labels.categories):,} labels, too many to adjust for. Make it coarser or, "
                "if it holds numbers, convert it with astype(float)."
            )
        covariates[name] = Labels(labels.codes, numeric)
    return covariates
