"""What cells would do if their neighbours were of other types."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from simvi_mo._utils.arrays import levels
from simvi_mo._utils.lookup import has_label, positions
from simvi_mo.data.access import Data
from simvi_mo.data.spatialdata import takes_spatialdata
from simvi_mo.errors import InputError, require_effects
from simvi_mo.tl.inputs import Selection, select_cells

if TYPE_CHECKING:
    from simvi_mo.effects import Effects


@takes_spatialdata
def counterfactual(
    data: Data, effects: Effects, replace: Mapping[Any, Any], *, features: Any = None, cells: Selection | None = None
) -> pd.DataFrame:
    """Predict each cell's change if its neighbours of one type were of another. Nothing is written to `data`.

    Each cell keeps its own type and place. The prediction adds up the effects of `Effects.drivers`, so it leaves out
    spill-over, and whatever part of a response follows no neighbour type.

    Parameters
    ----------
    data, effects
        The fitted data, and a result of `spatial_effects` on them without an exposure.
    replace
        From each type to the one that takes its place. All are replaced at once, so two can swap.
    features
        By default all.
    cells
        Give only these: names, a mask, or a dict such as ``{"cell_type": "macrophage"}``.

    Returns
    -------
    A float32 DataFrame of cells × features of changes in the outcome's units, and 0 where nothing changes. NaN where
    cells of that type do not meet such surroundings, or where the cell or the feature in its type was not tested.

    Examples
    --------
    >>> smo.tl.counterfactual(mdata, fx, replace={"macrophage": "fibroblast"}, features=["gene0"]).shape
    (800, 1)
    """
    # Here, so that the other tools do not import torch.
    from simvi_mo.effects.counterfactual import predicted_changes
    from simvi_mo.effects.result import require_room
    from simvi_mo.tl.earlier import neighbour_types, tested_row_of

    require_effects(effects)
    if (drivers := effects._estimated_drivers).exposures is not None:
        raise InputError("These are the effects of an exposure, not of neighbours. Run spatial_effects without one.")
    becomes = _replacement(replace, drivers.names, effects.params.get("by") or "cell type")
    columns, chosen = positions(effects.features, features, "features"), select_cells(data, cells)
    require_room(data.n_obs, len(columns))
    rows, neighbours = tested_row_of(data, effects), neighbour_types(data, effects)
    changes = np.full((data.n_obs, len(columns)), np.nan, np.float32)
    for code, own in levels(np.append(effects._cell_type.codes, -1)[rows]):
        if code >= 0 and chosen[own].any():
            changes[own] = predicted_changes(drivers, code, neighbours[own], becomes, columns)
    changes *= effects._scale[columns].astype(np.float32)
    table = pd.DataFrame(changes, data.obs_names, effects.features[columns], copy=False)
    return table if cells is None else table[chosen]


def _replacement(replace: Mapping[Any, Any], names: list[str], key: str) -> np.ndarray:
    """Give the code that each type's code becomes."""
    if not isinstance(replace, Mapping) or not replace or any(map(pd.api.types.is_list_like, replace.values())):
        raise InputError(f"replace is {replace!r}. Give one new type for each old one, as in {{'tumour': 'stroma'}}.")
    types, becomes = pd.Categorical(names, names), np.arange(len(names))
    for old, new in replace.items():
        becomes[has_label(types, old, key)] = has_label(types, new, key).argmax()
    return becomes
