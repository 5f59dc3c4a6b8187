"""One cell type's response to one driver, in every feature of a modality."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from simvi_mo._utils.lookup import has_label
from simvi_mo.data.access import Data, own_key, pick_modality
from simvi_mo.data.graph import SHELLS
from simvi_mo.errors import InputError, not_found
from simvi_mo.tl.inputs import Selection, select_cells

if TYPE_CHECKING:
    from simvi_mo.effects import Effects

#: The groups of a response, and the sign that makes an effect that group's excess over the other.
SIDES = {"high": 1, "low": -1}


class DriverResponse:
    """With the cell types, covariates and exposures of `effects`, whatever their outcome was."""

    def __init__(self, data: Data, effects: Effects, cell_type: str, driver: str, cells: Selection | None) -> None:
        # Here, so that the other tools do not import torch.
        from simvi_mo.tl.earlier import tested_row_of

        self._data, self._effects, self._narrowed = data, effects, cells is not None
        rows = tested_row_of(data, effects)
        self._tested = (rows >= 0) & select_cells(data, cells)
        types = effects._cell_type.take(np.where(self._tested, rows, -1), allow_fill=True).remove_unused_categories()
        self._members = has_label(types, cell_type, effects.params.get("by") or "cell type")
        self._cell_type, self._driver = types[self._members][0], str(driver)
        self._pair(effects)

    def labels(self) -> pd.Series:
        """Split the type's cells at the median of their exposure."""
        from simvi_mo.tl.earlier import driver_exposure

        exposure = pd.Series(driver_exposure(self._data, self._effects, self._driver, SHELLS[1]), self._data.obs_names)
        high = exposure.where(self._members).rank(pct=True) > 0.5
        labels = high.map({True: "high", False: "low"}).where(self._members)
        return labels.astype("category").rename(f"{self._driver} around {self._cell_type}")

    def by_side(self, modality: str) -> dict[str, pd.DataFrame]:
        """Give a table for each of the `SIDES`, with a row for each of the modality's features."""
        effects = self._on(modality)
        everything, types = np.arange(len(effects.features)), effects._cell_type.categories
        drivers = effects._estimated_drivers.only(self._pair(effects))
        table = drivers.table(everything, effects.features, effects._scale, types, 0.95).set_index("feature")
        table = table.reindex(effects.features)
        return {
            side: pd.DataFrame({"effect": sign * table["effect"]}).join(table[["pval", "qval", "robustness"]])
            for side, sign in SIDES.items()
        }

    def _on(self, modality: str) -> Effects:
        from simvi_mo.tl.earlier import stored_exposures
        from simvi_mo.tl.effects import spatial_effects

        data, effects, outcome = self._data, self._effects, own_key(self._data, modality) or "X"
        whole = effects.features.equals(pick_modality(data, modality).var_names) and not self._narrowed
        if effects.params["outcome"] == outcome and whole:
            return effects
        settings = {name: effects.params[name] for name in ("by", "covariates", "fit_key", "seed")}
        exposure = stored_exposures(data, effects)
        return spatial_effects(data, outcome, exposure=exposure, cells=self._tested, mode="shrunk", **settings)

    def _pair(self, effects: Effects) -> np.ndarray:
        drivers, types = effects._estimated_drivers, effects._cell_type.categories
        if self._cell_type not in types:
            raise InputError(f"Too few cells of {self._cell_type!r} are measured. Choose a larger type, or more cells.")
        own = np.flatnonzero(drivers.cell_type == types.get_loc(self._cell_type))
        names = np.array(drivers.names, object)[drivers.driver[own]]
        if self._driver not in names:
            raise not_found(self._driver, f"the drivers that {self._cell_type!r} meets", names)
        return own[names == self._driver]
