"""Compare effects between conditions, with the patient as the replicate."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from scipy import stats

from simvi_mo._utils.arrays import cross
from simvi_mo._utils.lookup import has_label
from simvi_mo._utils.multiple_testing import adjust_pvalues, cauchy_combination
from simvi_mo.data.access import Data, categories
from simvi_mo.data.covariates import Labels
from simvi_mo.data.spatialdata import takes_spatialdata
from simvi_mo.errors import InputError, require_effects
from simvi_mo.tl.inputs import Selection, select_cells

if TYPE_CHECKING:
    from simvi_mo.data.modalities import ModalityChoice
    from simvi_mo.effects import Effects
    from simvi_mo.effects.by_sample import SampleEffects


@takes_spatialdata
def compare(
    data: Data,
    effects: Effects,
    *,
    sample_key: str,
    condition_key: str,
    group: Any = None,
    reference: Any = None,
    cells: Selection | None = None,
    by_type: bool = False,
    outcome: Any = None,
    modalities: ModalityChoice = None,
) -> pd.DataFrame:
    """Test whether each feature's response to a driver differs between two conditions, in size or in sign.

    Each patient gives one signed effect per feature, cell type and driver. These are compared by a t-test, which is
    paired if every patient has both conditions.

    Parameters
    ----------
    data, effects
        The fitted data, and a result of `spatial_effects` on them, whose outcome, cell types, covariates and
        exposures are used.
    sample_key, condition_key
        The obs columns of patients and of conditions.
    group, reference
        The two conditions. If there are only two, the reference is by default the first in alphabetical order.
    cells
        Use only these: names, a mask, or a dict such as ``{"cell_type": "tumour"}``.
    by_type
        Give a row for each ``feature``, cell type and driver, each with its own test.
    outcome, modalities
        Needed again if they were passed to `spatial_effects` as objects.

    Returns
    -------
    A DataFrame with a row per feature, indexed by its name, or with `by_type` a row per test.

    ``feature`` : str
        With `by_type` only.
    ``cell_type``, ``driver`` : str
        Those of the test or, without `by_type`, where the conditions differ most clearly. ``"(all types)"`` pools the
        types, and ``"(learned surroundings)"`` is the direction of the fit's treatment along which the feature changes
        most.
    ``effect_reference``, ``effect_group`` : float
        The patients' mean change over the driver's range in each condition, in the outcome's units.
    ``size_reference``, ``size_group`` : float
        Their absolute values.
    ``difference`` : float
        How far apart the two effects are, in the outcome's units; positive where the group's is the larger in size.
    ``pval`` : float
        Two-sided, for equal effects. Without `by_type`, the Cauchy combination over cell types and drivers.
    ``qval`` : float
        Benjamini–Hochberg, over the rows. With `by_type`, rows in which patients respond weigh more.
    ``call`` : str
        The feature's call in `effects`.
    ``attrs["conditions"]``, ``attrs["n_patients"]`` : list
        The names and sizes of the reference and the group.
    ``attrs["paired"]`` : bool
        Whether the tests were paired.

    Examples
    --------
    >>> keys = {"sample_key": "patient", "condition_key": "condition"}
    >>> changed = smo.tl.compare(mdata, fx, **keys, reference="control").query("qval < 0.05")
    >>> list(smo.tl.compare(mdata, fx, **keys, by_type=True))[:3]
    ['feature', 'cell_type', 'driver']
    """
    # Here, so that the other tools do not import torch.
    from simvi_mo.effects.by_sample import sample_effects
    from simvi_mo.tl.earlier import repeated_problem

    require_effects(effects)
    replicates = Replicates.of(data, sample_key, condition_key, reference, group, select_cells(data, cells))
    within = [Labels(categories(data, key).codes) for key in (sample_key, condition_key)]
    problem = repeated_problem(data, effects, outcome, modalities, list(effects.features), within)
    blocks = sample_effects(problem, replicates.sample_of, effects.params["seed"])
    return comparison_table(blocks, replicates, effects.table["call"].reindex(effects.features), by_type=by_type)


@dataclass(frozen=True, eq=False)
class Replicates:
    """Each patient in each of two conditions."""

    #: The replicate of each row of the data, or -1.
    sample_of: np.ndarray
    is_group: np.ndarray
    paired: bool
    #: Of the reference and the group.
    names: tuple[Any, Any]

    @classmethod
    def of(cls, data: Data, sample_key: str, key: str, reference: Any, group: Any, used: np.ndarray) -> Replicates:
        patients, conditions = categories(data, sample_key), categories(data, key)
        in_reference, in_group = _two_conditions(conditions, reference, group, key)
        used = used & (in_reference | in_group) & (patients.codes >= 0)
        sample_of = np.full(data.n_obs, -1)
        sample_of[used] = cross(patients.codes[used], in_group[used])
        first = np.flatnonzero(used)[np.unique(sample_of[used], return_index=True)[1]]
        is_group, n_patients = in_group[first], len(set(patients.codes[first]))
        if min(is_group.sum(), (~is_group).sum()) < 2:
            raise InputError(
                f"The conditions have {(~is_group).sum()} and {is_group.sum()} values of obs[{sample_key!r}], but each "
                "needs at least 2: cells of one patient are not replicates."
            )
        if len(first) not in (n_patients, 2 * n_patients):
            raise InputError(
                f"Some values of obs[{sample_key!r}] occur in both conditions and some in one. Keep one kind with "
                "cells=, or in a sheet leave the others' condition empty."
            )
        names = conditions[in_reference][0], conditions[in_group][0]
        return cls(sample_of, is_group, len(first) > n_patients, names)


def comparison_table(
    blocks: Iterable[SampleEffects], replicates: Replicates, calls: pd.Series, *, by_type: bool = False
) -> pd.DataFrame:
    """Test the samples' effects, which cover the features of `calls` in their order."""
    from simvi_mo.effects.problem import MIN_CELLS

    tests = (_tests(found, replicates.is_group, paired=replicates.paired) for found in blocks)
    table = pd.concat(
        [pd.DataFrame(_every_row(own) if by_type else _clearest_row(own)) for own in tests], ignore_index=True
    )
    if table["pval"].isna().all():
        raise InputError(
            f"Nothing can be compared: each condition needs two patients with {MIN_CELLS} tested cells whose "
            "surroundings vary. Use more cells, or larger samples."
        )

    table.insert(0, "feature", calls.index.repeat(len(table) // len(calls)))
    before, after = table["effect_reference"], table["effect_group"]
    table = table.assign(
        size_reference=before.abs(),
        size_group=after.abs(),
        difference=(after - before) * np.where(after + before < 0, -1, 1),
        pval=table.pop("pval"),
        qval=lambda each: adjust_pvalues(each["pval"], each["weight"].to_numpy() if by_type else None),
        call=table["feature"].map(calls),
    ).drop(columns="weight")
    table = (
        table.dropna(subset="pval").reset_index(drop=True) if by_type else table.set_index("feature").rename_axis(None)
    )
    n_patients = np.bincount(replicates.is_group).tolist()
    table.attrs = {
        "conditions": list(map(str, replicates.names)),
        "n_patients": n_patients,
        "paired": replicates.paired,
    }
    return table


def _tests(found: SampleEffects, is_group: np.ndarray, *, paired: bool) -> dict[str, np.ndarray]:
    """Give arrays of rows × features."""
    effects, shape = found.effects.reshape(len(is_group), -1).astype(np.float64), found.strength.shape
    before, after = pd.DataFrame(effects[~is_group]), pd.DataFrame(effects[is_group])
    pvalues = (_paired(after - before) if paired else _unpaired(before, after)).reshape(shape)
    # Conditions can differ only where some patients respond, so the row that stands out most gets half of the weight.
    weights = np.where(np.isnan(pvalues), 0, found.strength + 1)
    weights /= weights.sum(0).clip(1)
    weights[weights.argmax(0), np.arange(shape[1])] += 1
    names = {"cell_type": found.cell_types, "driver": found.drivers}
    return {name: np.broadcast_to(np.array(each, object)[:, None], shape) for name, each in names.items()} | {
        "effect_reference": before.mean().to_numpy().reshape(shape),
        "effect_group": after.mean().to_numpy().reshape(shape),
        "pval": pvalues,
        "weight": weights,
    }


def _every_row(tests: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    return {name: values.T.ravel() for name, values in tests.items()}


def _clearest_row(tests: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Join each feature's p-values, and show the row that contributes most."""
    joined = cauchy_combination(tests["pval"], tests["weight"])
    best = np.nan_to_num(tests["weight"] / (tests["pval"] + 1e-300)).argmax(0), np.arange(len(joined))
    return {name: np.where(np.isnan(joined), np.nan, each[best]) for name, each in tests.items()} | {"pval": joined}


def _two_conditions(conditions: pd.Categorical, reference: Any, group: Any, key: str) -> tuple[np.ndarray, np.ndarray]:
    names = sorted(conditions.categories)
    if (reference is None or group is None) and len(names) != 2:
        raise InputError(
            f"obs[{key!r}] has the values {names[:8]}. Name two with group= and reference= (--conditions)."
        )
    if reference is None and group is None:
        reference = names[0]
    known = ~conditions.isna()
    in_reference = (
        known & ~has_label(conditions, group, key) if reference is None else has_label(conditions, reference, key)
    )
    in_group = known & ~in_reference if group is None else has_label(conditions, group, key)
    if (in_reference & in_group).any():
        raise InputError("group and reference overlap. Name two different conditions.")
    return in_reference, in_group


def _paired(differences: pd.DataFrame) -> np.ndarray:
    return 2 * stats.t.sf((differences.mean() / differences.sem()).abs(), differences.count() - 1)


def _unpaired(before: pd.DataFrame, after: pd.DataFrame) -> np.ndarray:
    """Welch's test, feature by feature on the samples that measure it."""
    variances = [each.sem() ** 2 for each in (before, after)]
    total = variances[0] + variances[1]
    degrees = total**2 / (variances[0] ** 2 / (before.count() - 1) + variances[1] ** 2 / (after.count() - 1))
    return 2 * stats.t.sf((after.mean() - before.mean()).abs() / total**0.5, degrees)
