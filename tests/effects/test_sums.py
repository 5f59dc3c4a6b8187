from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import simvi_mo as smo
from simvi_mo.effects.by_sample import sample_effects
from simvi_mo.effects.calls import tabulate
from simvi_mo.effects.sample_files import added_sample_effects, write_sample_sums
from simvi_mo.effects.sums import add_up
from simvi_mo.tl.earlier import repeated_problem
from simvi_mo.tl.effects import effects_with_sums


@pytest.fixture(scope="module")
def fitted():
    adata = smo.datasets.simulate(3200, 40, 0, n_proteins=0, n_patients=4, strength=1, store_effects=False)["rna"]
    smo.fit(adata, library_key="section", labels_key="cell_type", config={"epochs": 2, "progress": False})
    return adata


@pytest.fixture(scope="module")
def estimated(fitted):
    return effects_with_sums(fitted, None, exposure=None, covariates=None, seed=0)


def test_one_part_adds_up_to_itself(estimated):
    effects, sums = estimated
    added = add_up(lambda: [sums])
    table, by_type = tabulate(added)
    pd.testing.assert_frame_equal(table, effects.table.drop(columns="label"), rtol=1e-4, check_dtype=False)
    pd.testing.assert_frame_equal(by_type, effects.by_type, rtol=1e-4, check_dtype=False)
    drivers = added.drivers.table(np.arange(40), added.features, np.ones(40), added.types, 0.95)
    pd.testing.assert_frame_equal(drivers, effects.drivers(), rtol=1e-3, atol=1e-4, check_dtype=False)


def test_equal_parts_get_fishers_pvalue_by_the_names_of_features_and_types(estimated):
    sums = estimated[1]
    other = np.random.default_rng(0).random(sums.by_type["pval"].shape)
    by_type = {name: each[::-1, :0:-1] for name, each in (sums.by_type | {"pval": other}).items()}
    by_feature = {name: each[:0:-1] for name, each in sums.by_feature.items()}
    no_drivers = {"drivers": sums.drivers.only(np.zeros(0, int)), "shared_error": sums.shared_error[:0]}
    second = replace(
        sums,
        features=sums.features[:0:-1],
        types=sums.types[::-1],
        by_type=by_type,
        by_feature=by_feature,
        **no_drivers,
    )
    added, tested = add_up(lambda: [sums, second]).by_type, sums.by_type["pval"] > 1e-200
    expected = stats.combine_pvalues([np.where(tested, sums.by_type["pval"], 1), other]).pvalue
    expected[:, 0] = sums.by_type["pval"][:, 0]
    np.testing.assert_allclose(added["pval"][tested], expected[tested], rtol=1e-6)
    np.testing.assert_array_equal(added["n_cells"], sums.by_type["n_cells"] * np.append(1, [2] * 39))


def test_null_pvalues_of_unequal_parts_stay_uniform(estimated):
    sums, rng = estimated[1], np.random.default_rng(0)
    shape, pvalues = sums.by_type["pval"].shape, []
    for _ in range(10):
        changes = [{"pval": rng.random(shape), "n_detected": np.full(shape, size)} for size in (20, 500, 50_000)]
        parts = [replace(sums, by_type=sums.by_type | change) for change in changes]
        pvalues += list(add_up(parts.copy).by_type["pval"].ravel())
    assert stats.kstest(pvalues, "uniform").pvalue > 0.01


def test_more_parts_narrow_a_drivers_interval_but_for_the_error_that_they_share(estimated):
    sums = estimated[1]
    for shared, narrowing in ((0, 1 / 2), (1, 1)):
        part = replace(sums, shared_error=shared * (1 - 1e-6) * sums.drivers.error)
        added = add_up(([part] * 4).copy).drivers
        np.testing.assert_allclose(added.error, narrowing * sums.drivers.error, rtol=1e-3)
        np.testing.assert_allclose(added.effect, sums.drivers.effect, rtol=1e-3)


def test_samples_in_separate_files_give_their_effects_over_one_range(fitted, estimated, tmp_path):
    effects, patient = estimated[0], pd.factorize(fitted.obs["patient"])[0]
    problem = repeated_problem(fitted, effects, None, None, list(effects.features))
    (expected,) = sample_effects(problem, patient, 0)
    for half in (0, 1):
        write_sample_sums(problem, np.where(patient % 2 == half, patient, -1), 0, tmp_path / f"{half}.h5")
    (added,) = added_sample_effects(sorted(tmp_path.iterdir()), effects.features, 4)
    assert (added.cell_types, added.drivers) == (expected.cell_types, expected.drivers)
    clear = (expected.strength > 10) & np.isfinite(expected.effects + added.effects)
    assert clear.sum() > 50
    assert np.median(np.abs(added.effects[clear] / expected.effects[clear] - 1)) < 0.05
