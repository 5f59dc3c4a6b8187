"""Niches of cells and of spots: their scale, their number, patients and fragments."""

import numpy as np
import pandas as pd
import pytest
import torch
from anndata import AnnData, concat
from sklearn.metrics import adjusted_rand_score

import simvi_mo as smo
from simvi_mo.closed_form.pooling import scale_for
from simvi_mo.closed_form.regions import mean_rand_index

QUICK = {"epochs": 3, "progress": False}
GRID = np.indices((24, 24)).reshape(2, -1).T.astype(float)


def spots(region, seed=0, batch_spread=0.0):
    """Give counts on a grid, in which each region has a profile of its own."""
    genes, rng = np.random.default_rng(0), np.random.default_rng(seed + 1)
    profiles = genes.normal(0, 0.7, 120) + genes.normal(0, 0.9, (4, 120)) * (genes.random((4, 120)) < 0.3)
    counts = rng.poisson(3 * np.exp(profiles[region] + rng.normal(0, batch_spread, 120))).astype(np.float32)
    obs = pd.DataFrame({"region": region, "patient": str(seed)}, [f"{seed}-{i}" for i in range(len(region))])
    return AnnData(counts, obs, obsm={"spatial": GRID})


@pytest.fixture(scope="module")
def follicles():
    """Two halves, dotted with follicles of two by two spots."""
    adata = spots(np.where((GRID % 6 < 2).all(1), 2, GRID[:, 0] > 11))
    smo.fit(adata, config=QUICK)
    return adata


def test_layers_of_cells_are_pooled_widely_and_counted(trained):
    mdata = trained.copy()
    found = smo.tl.niches(mdata)
    assert found.nunique() == 4
    assert found.attrs["scale"] > 60
    assert adjusted_rand_score(mdata.obs["niche"], mdata.obs["region"]) > 0.75
    assert adjusted_rand_score(smo.tl.niches(mdata, 4, scale=1), mdata.obs["region"]) < 0.5
    assert smo.tl.niches(mdata, 7, key_added="fine").value_counts(sort=False).is_monotonic_decreasing


def test_follicles_two_spots_wide_show_unless_a_wider_scale_is_asked_for(follicles):
    adata = follicles.copy()
    found = smo.tl.niches(adata)
    assert found.attrs["scale"] < 30
    assert adjusted_rand_score(found, adata.obs["region"]) > 0.95
    assert smo.tl.niches(adata, 3, scale=found.attrs["scale"]).equals(found)
    assert adjusted_rand_score(smo.tl.niches(adata, 3, scale=600), adata.obs["region"]) < 0.8
    np.testing.assert_array_equal(adata.obsm["X_niche"], follicles.obsm["X_niche"])


def test_a_small_tissue_is_not_cut_into_patches_of_smoothed_noise():
    adata = smo.datasets.simulate(400, 60, 0, n_proteins=0)["rna"].copy()
    smo.fit(adata, config=QUICK)
    assert 2 <= smo.tl.niches(adata).nunique() <= 5


def test_the_scale_grows_with_noise_and_on_spots_stays_within_the_range_of_the_structure():
    assert scale_for(0.7, 0.65, False) < scale_for(0.45, 0.4, False) < scale_for(0.2, 0.18, False)
    assert scale_for(0.35, 0.15, True) < scale_for(0.7, 0.65, True) < scale_for(0.35, 0.15, False)
    assert scale_for(0.1, 0.05, True) == scale_for(-0.01, 0, True) == scale_for(0.1, 0.05, False)


def test_a_region_that_fills_one_patient_survives_batch_correction():
    # Where each of three regions ends. The fourth fills the rest.
    borders = [(12, 24, 24), (10, 18, 24), (14, 20, 22), (1, 2, 3)]
    adata = concat([spots(np.digitize(GRID[:, 0], each), seed, 0.2) for seed, each in enumerate(borders)])
    smo.fit(adata, library_key="patient", config=QUICK)
    assert adjusted_rand_score(smo.tl.niches(adata, 4), adata.obs["region"]) > 0.9


def test_fragments_get_no_niche_of_their_own(small_tissue):
    adata = small_tissue["rna"].copy()
    adata.obsm["spatial"] = xy = np.array(adata.obsm["spatial"])
    xy[:40] = 2000 + 900 * (np.arange(40) // 5)[:, None] + np.random.default_rng(0).normal(0, 6, (40, 2))
    smo.fit(adata, config=QUICK)
    found = smo.tl.niches(adata, 8)
    assert set() < set(found.iloc[:40].dropna()) <= set(found.iloc[40:])


@pytest.mark.parametrize("number", [1, 40, 576])
def test_any_number_up_to_the_cells_labels_every_cell(follicles, number):
    found = smo.tl.niches(follicles.copy(), number)
    assert found.notna().all()
    assert 0.8 * number <= found.nunique() <= number


@pytest.mark.parametrize("options", [{"n_niches": 0}, {"n_niches": 2.5}, {"scale": 0}, {"scale": "wide"}])
def test_other_numbers_are_refused_and_nothing_is_written(follicles, options):
    with pytest.raises(smo.InputError, match="from 1 to"):
        smo.tl.niches(follicles, **options)
    assert "niche" not in follicles.obs


def test_the_callers_default_dtype_changes_nothing(follicles):
    expected = smo.tl.niches(follicles.copy(), scale=20)
    torch.set_default_dtype(torch.float64)
    try:
        assert smo.tl.niches(follicles.copy(), scale=20).equals(expected)
    finally:
        torch.set_default_dtype(torch.float32)


def test_the_mean_rand_index_matches_scikit_learn():
    rng = np.random.default_rng(0)
    labels = np.where(rng.random((3, 200)) < 0.6, rng.integers(4, size=200), rng.integers(5, size=(3, 200)))
    expected = np.mean([adjusted_rand_score(labels[a], labels[b]) for a, b in [(0, 1), (0, 2), (1, 2)]])
    assert mean_rand_index(labels) == pytest.approx(expected)
