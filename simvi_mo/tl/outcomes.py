"""Turn whatever a user names as an outcome into a stream of values by cell."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from simvi_mo._utils.arrays import inverse_map
from simvi_mo._utils.lookup import positions
from simvi_mo.data import access
from simvi_mo.data.measurements import Measurements
from simvi_mo.data.modalities import ModalityChoice, choose_modalities, given_plugin, plugin_for_key
from simvi_mo.data.slots import StoredFit, has_record, read_fit
from simvi_mo.effects.outcome import Chunk, Outcome, take_columns
from simvi_mo.errors import InputError, not_found
from simvi_mo.plugin import Modality, lifecycle

#: Enough cells to show that a matrix was changed.
_PROBED_CELLS = 300


@dataclass
class Chosen:
    outcome: Outcome
    #: What selects it again; None for values that the caller passed.
    name: str | list[str] | None
    #: The nuisance covariates of the modality that it comes from, if any.
    covariates: np.ndarray | None = None
    #: Where its values are, if it is a whole modality.
    measurements: Measurements | None = None


def choose_outcome(
    data: access.Data, outcome: Any, fitted: StoredFit | None, modalities: ModalityChoice = None, features: Any = None
) -> Chosen:
    chosen = _find(data, outcome, fitted, modalities)
    if features is not None:
        columns = pd.unique(positions(chosen.outcome.features, features, "outcome's features"))
        if not len(columns):
            raise InputError("`features` selects nothing. Name at least one, or pass None for all.")
        chosen.outcome = chosen.outcome.narrowed(columns)
    return chosen


def modality_values(
    data: access.Data, name: Any, features: Any, *, modalities: ModalityChoice = None, fit_key: str | None = None
) -> pd.DataFrame:
    """Give cells × a few features of any outcome, on the scale on which effects are estimated."""
    fitted = read_fit(data, fit_key) if has_record(data, fit_key) else None
    outcome = choose_outcome(data, name, fitted, modalities, features).outcome
    return pd.DataFrame(outcome.load(), data.obs_names, outcome.features)


def _find(data: access.Data, outcome: Any, fitted: StoredFit | None, modalities: ModalityChoice) -> Chosen:
    available = access.modalities_of(data)
    if outcome is None:
        access.pick_modality(data, None)
        outcome = next(iter(available))
    if isinstance(outcome, list | tuple | pd.Index) and all(isinstance(name, str) for name in outcome):
        columns = {name: access.obs_column(data, name) for name in outcome}
        return Chosen(Outcome.of(pd.DataFrame(columns)), list(outcome))
    if not isinstance(outcome, str):
        return Chosen(_aligned(data, outcome), None)

    key, _, slot = (outcome, "", "") if outcome in available else outcome.partition(":")
    if isinstance(data, AnnData) and _names_the_matrix(data, outcome, fitted):
        key = ""
    if key in available and not slot:
        return _modality(data, key, fitted, modalities)
    if key not in available:
        holders = [name for name, adata in available.items() if outcome in adata.obsm]
        key, slot = (holders[0] if len(holders) == 1 and (outcome not in data.obsm or not holders[0]) else "?"), outcome
    if key in available and slot in available[key].obsm:
        values = _with_names(available[key].obsm[slot], slot).placed(access.rows_in(data, key))
        if fitted is None or key not in fitted.record.modalities:
            return Chosen(values, outcome)
        values.measured &= fitted.observed[key]
        return Chosen(values, outcome, fitted.covariates[key])
    if isinstance(table := data.obsm.get(outcome), pd.DataFrame):
        return Chosen(Outcome.of(table), outcome)
    if access.has_obsm(data, outcome):
        return Chosen(_with_names(access.obsm_values(data, outcome), outcome), outcome)
    if outcome in access.obs_keys(data) or (key in available and slot in available[key].obs):
        return Chosen(Outcome.of(access.obs_column(data, outcome)), outcome)
    slots = [f"{name}:{slot}".lstrip(":") for name, adata in available.items() for slot in adata.obsm]
    choices = [*(name or "rna" for name in available), *slots, *access.obs_keys(data)]
    raise not_found(outcome, "the modalities, obsm or obs", choices, "Choose single features with features=.")


def _names_the_matrix(adata: AnnData, outcome: str, fitted: StoredFit | None) -> bool:
    """Tell whether an outcome starts with a key for an AnnData's own modality. "X" always does: it is often in obs."""
    key = outcome.partition(":")[0]
    if outcome != "X" and outcome in (*adata.obs, *adata.obsm):
        return False
    named = plugin_for_key(key) if key else None
    used = fitted and "" in fitted.record.modalities and fitted.record.modalities[""]["name"]
    if named and used and named != used:
        raise InputError(f"The data hold one modality, fitted as {used!r}. Give {key!r} as a table, or use a MuData.")
    return key == "X" or bool(named)


def _with_names(values: Any, slot: str) -> Outcome:
    n_columns = values.shape[1] if values.ndim > 1 else 1
    return Outcome.of(values, pd.Index([f"{slot.removeprefix('X_')}_{index + 1}" for index in range(n_columns)]))


def _aligned(data: access.Data, values: Any) -> Outcome:
    if isinstance(values, AnnData):
        raise InputError("The outcome is an AnnData. Give the key of its modality, or its .to_df().")
    outcome = Outcome.of(values)
    rows = access.rows_of(data, values, len(outcome.measured), "the outcome")
    return outcome if np.array_equal(rows, np.arange(len(outcome.measured))) else outcome.placed(rows)


def _modality(data: access.Data, key: str, fitted: StoredFit | None, choice: ModalityChoice) -> Chosen:
    adata, rows = access.pick_modality(data, key), access.rows_in(data, key)
    given = choice if isinstance(choice, Modality | str) else given_plugin(data, choice, key)
    description = fitted.record.modalities.get(key) if fitted else None
    stored = modality = None
    if fitted and description and (given is None or lifecycle.is_instance_of(given, description)):
        measurements = Measurements(key, adata, lifecycle.restore(description, key, given))
        stored = _stored_covariates(measurements, rows, fitted, as_they_are=given is not None)
        # The caller's own options suit values that have changed; a bare name keeps the fit's.
        modality = None if isinstance(given, Modality) else measurements.modality
    as_fitted = stored is not None
    if stored is None:
        modality = modality or choose_modalities(data, {key: given} if given else key, "default")[key]
        modality.features = []
        measurements, stored = _fit_anew(Measurements(key, adata, modality))
    if len(measurements.partial):
        measurements = measurements.widened(fitted.record.widened.get(key) if fitted and as_fitted else None)
    (covariates, measured), names = stored, measurements.present
    own = pd.Index(measurements.modality.features).get_indexer(names)

    def stream(columns: np.ndarray, wanted: np.ndarray | None) -> Iterator[Chunk]:
        def values_of(part: slice | np.ndarray, chunk: AnnData) -> Chunk:
            values = measurements.outcome(chunk, np.nan_to_num(covariates[part]))
            return np.r_[part], take_columns(values, own[columns])

        return measurements.map(values_of, wanted)

    additive = lifecycle.additive_scale_of(measurements.modality, np.nan_to_num(covariates))
    outcome = Outcome(names, measured, stream, additive=additive).placed(rows)
    return Chosen(outcome, key or "X", access.take_rows(covariates, rows), measurements)


def _stored_covariates(
    measurements: Measurements, rows: np.ndarray, fitted: StoredFit, *, as_they_are: bool
) -> tuple[np.ndarray, np.ndarray] | None:
    """Give the fit's covariates and mask by the modality's rows, or None if its values or features changed since."""
    modality, key, names = measurements.modality, measurements.key, measurements.present.drop(measurements.partial)
    cell_of_row = inverse_map(rows, measurements.n_rows)
    covariates = access.take_rows(fitted.covariates[key], cell_of_row)
    measured = access.take_rows(fitted.observed[key], cell_of_row, False)
    then, now = _witnessed(measurements, access.take_rows(fitted.witnesses[key], cell_of_row, -1))
    changed = not np.allclose(now, then, rtol=1e-3)
    if changed and not (as_they_are or _same_scale(then, now)):
        at = np.abs(now - then).argmax()
        raise measurements.transformed_error(then[at], now[at])
    if changed or not names.isin(modality.features).all():
        return None
    probed = np.flatnonzero(measured)[:_PROBED_CELLS]
    probe = measurements.read(probed)
    if not len(then):
        with measurements.named_errors():
            modality.validate(probe)
    # With features removed, depth can no longer be recomputed: that is why it is stored.
    same = len(names) < len(modality.features) or np.allclose(modality.covariates(probe), covariates[probed], atol=1e-3)
    return (covariates, measured) if same else None


def _witnessed(measurements: Measurements, witnesses: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Give some values as the fit saw them, and as they are now."""
    if not witnesses.size:
        return np.zeros(0), np.zeros(0)
    features = witnesses[:, 0].astype(int)
    rows = np.flatnonzero((features >= 0) & (measurements.columns[features] >= 0))[:_PROBED_CELLS]
    matrix = measurements.main(measurements.read(rows))
    return witnesses[rows, 1], np.array([matrix[at, feature] for at, feature in enumerate(features[rows])])


def _same_scale(then: np.ndarray, now: np.ndarray) -> bool:
    """Counts stay whole when they are thinned, and a correction changes the largest values little."""
    return not (np.concatenate([then, now]) % 1).any() or bool(0.5 < np.linalg.norm(now) / np.linalg.norm(then) < 2)


def _fit_anew(unfitted: Measurements) -> tuple[Measurements, tuple[np.ndarray, np.ndarray]]:
    """Fit a plugin to the values as they are now, and give what `_stored_covariates` would."""
    with unfitted.named_errors():
        measurements, _ = unfitted.fitted(np.arange(unfitted.n_rows), 0)
    plugin = measurements.modality
    parts = measurements.map(lambda _, chunk: (plugin.covariates(chunk), measurements.is_measured(chunk)))
    covariates, measured = map(np.concatenate, zip(*parts, strict=True))
    return measurements, (np.where(measured[:, None], covariates, np.nan), measured)
