"""Compare effects between conditions, with the patient as the replicate."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from scipy import stats

from simvi_mo._utils.arrays import cross
from simvi_mo._utils.multiple_testing import adjust_pvalues
from simvi_mo.data.access import Data, categories
from simvi_mo.data.covariates import Labels
from simvi_mo.data.slots import read_fit
from simvi_mo.errors import InputError, require_effects
from simvi_mo.tl.inputs import Selection, has_label, select_cells

if TYPE_CHECKING:
    from simvi_mo.data.modalities import ModalityChoice
    from simvi_mo.effects import Effects


def compare(
    data: Data,
    effects: Effects,
    *,
    sample_key: str,
    condition_key: str,
    group: Any = None,
    reference: Any = None,
    cells: Selection | None = None,
    outcome: Any = None,
    modalities: ModalityChoice = None,
) -> pd.DataFrame:
    """Test whether each feature's spatial effect is larger in one condition than in another.

    Each patient gives one number per feature: the standard deviation of the effect across its cells. These are compared
    by a t-test, which is paired if every patient has both conditions.

    Parameters
    ----------
    data, effects
        The fitted data, and a result of `spatial_effects` on them, whose outcome and covariates are used.
    sample_key, condition_key
        The obs columns of patients and of conditions.
    group, reference
        The two conditions. If there are only two, the reference is by default the first in alphabetical order.
    cells
        Use only these: names, a mask, or a dict such as ``{"cell_type": "tumour"}``.
    outcome, modalities
        Needed again if they were passed to `spatial_effects` as objects.

    Returns
    -------
    By feature: ``size_reference`` and ``size_group`` in the outcome's units, their ``difference``, ``pval``, ``qval``,
    and the ``call`` of `effects`.
    """
    # Here, so that the other tools do not import torch.
    from simvi_mo.effects.by_sample import effect_sizes
    from simvi_mo.tl.outcomes import choose_outcome
    from simvi_mo.tl.problems import effect_covariates, effect_problem

    require_effects(effects)
    if outcome is None and (outcome := effects.params["outcome"]) is None:
        raise InputError("These effects were estimated on values that you passed. Pass them again as outcome=.")
    patients, conditions = categories(data, sample_key), categories(data, condition_key)
    in_reference, in_group = _two_conditions(conditions, reference, group, condition_key)
    used = select_cells(data, cells) & (in_reference | in_group) & (patients.codes >= 0)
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
            f"Some values of obs[{sample_key!r}] occur in both conditions and some in one. Keep one kind with cells=."
        )

    fitted = read_fit(data, effects.params.get("fit_key"))
    chosen = choose_outcome(data, outcome, fitted, modalities, list(effects.features))
    covariates = effect_covariates(data, effects.params.get("covariates")).values()
    within = [Labels(patients.codes), Labels(conditions.codes)]
    by, fit_key, seed = (effects.params.get(name) for name in ("by", "fit_key", "seed"))
    problem = effect_problem(data, fitted, chosen, [*covariates, *within], by, fit_key, seed or 0)
    sizes = effect_sizes(problem, sample_of)
    before, after = pd.DataFrame(sizes[~is_group]), pd.DataFrame(sizes[is_group])
    pval = _paired(after - before) if len(first) > n_patients else _unpaired(before, after)
    columns = {"size_reference": before.mean(), "size_group": after.mean(), "difference": after.mean() - before.mean()}
    table = pd.DataFrame(columns | {"pval": pval, "qval": adjust_pvalues(pval)}).set_axis(effects.features)
    return table.assign(call=effects.table["call"])


def _two_conditions(conditions: pd.Categorical, reference: Any, group: Any, key: str) -> tuple[np.ndarray, np.ndarray]:
    names = sorted(conditions.categories)
    if (reference is None or group is None) and len(names) != 2:
        raise InputError(f"obs[{key!r}] has the values {names[:8]}. Name two with group= and reference=.")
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
