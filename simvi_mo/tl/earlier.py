"""Go back from a result of `spatial_effects` to the cells, neighbours and exposures that gave it."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import numpy as np
import pandas as pd

from simvi_mo._utils.arrays import inverse_map
from simvi_mo.data import access
from simvi_mo.data.covariates import Labels
from simvi_mo.data.modalities import ModalityChoice
from simvi_mo.data.slots import read_fit
from simvi_mo.effects.bases import type_shares
from simvi_mo.effects.geometry import Geometry
from simvi_mo.effects.problem import Problem
from simvi_mo.effects.result import Effects
from simvi_mo.errors import InputError
from simvi_mo.tl.cell_types import identities_of
from simvi_mo.tl.exposures import as_exposures
from simvi_mo.tl.outcomes import choose_outcome
from simvi_mo.tl.problems import effect_covariates, effect_problem, geometry_of, types_of


def repeated_problem(
    data: access.Data,
    effects: Effects,
    outcome: Any,
    modalities: ModalityChoice,
    features: list[Any],
    within: Collection[Labels] = (),
) -> Problem:
    """Set up again what gave `effects`, for some features, comparing cells only `within` these labels too."""
    params, fit_key = effects.params, effects.params.get("fit_key")
    if outcome is None and (outcome := params["outcome"]) is None:
        raise InputError("These effects were estimated on values that you passed. Pass them again as outcome=.")
    fitted, covariates = read_fit(data, fit_key), effect_covariates(data, params.get("covariates")).values()
    chosen = choose_outcome(data, outcome, fitted, modalities, features)
    problem = effect_problem(data, fitted, chosen, [*covariates, *within], params.get("by"), fit_key, params["seed"])
    problem.chosen = tested_row_of(data, effects) >= 0
    if (table := stored_exposures(data, effects)) is not None:
        problem.exposures = as_exposures(data, table, fit_key)
    return problem


def tested_row_of(data: access.Data, effects: Effects) -> np.ndarray:
    """Give each cell's place among those that `effects` tested, or -1."""
    rows = access.match_cells(data.obs_names, effects.cells, "the effects")
    return access.take_rows(inverse_map(effects._rows, len(effects.cells)), rows, -1)


def stored_exposures(data: access.Data, effects: Effects) -> pd.DataFrame | None:
    if effects._drivers is None or effects._drivers.exposures is None:
        return None
    values = access.take_rows(effects._drivers.exposures, tested_row_of(data, effects))
    return pd.DataFrame(values, data.obs_names, effects._drivers.names)


def neighbour_types(data: access.Data, effects: Effects, geometry: Geometry | None = None) -> np.ndarray:
    """Give cells × nearest neighbours of their numbers among the drivers, with -1 for none."""
    fit_key = effects.params.get("fit_key")
    fitted, names = read_fit(data, fit_key), effects._estimated_drivers.names
    types = identities_of(fitted, types_of(data, fitted, effects.params.get("by"))).cell_type.remove_unused_categories()
    for name in types.categories.difference(names):
        raise InputError(f"The cell type {name!r} is new since these effects were estimated. Estimate them again.")
    return np.append(types.set_categories(names).codes, -1)[(geometry or geometry_of(data, fitted, fit_key)).nearest]


def driver_exposure(
    data: access.Data, effects: Effects, driver: str, reach: int, geometry: Geometry | None = None
) -> np.ndarray:
    """Give each cell's exposure or, for a neighbour type, its share among the `reach` nearest."""
    if (table := stored_exposures(data, effects)) is not None:
        return table[driver].to_numpy()
    names = effects._estimated_drivers.names
    return type_shares(neighbour_types(data, effects, geometry)[:, :reach], len(names))[:, names.index(driver)]
