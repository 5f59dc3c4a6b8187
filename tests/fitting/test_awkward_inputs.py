"""Awkward cells and features give finite results, and are counted."""

import numpy as np
import pytest
from scipy import sparse

import simvi_mo as smo
from simvi_mo.data.slots import read_fit


@pytest.fixture
def mdata():
    return smo.datasets.simulate(300, 30, 60, n_proteins=12)


@pytest.fixture(params=["default", "paper"])
def run(request):
    def fit_and_estimate(data, **options):
        config = {"epochs": 2, "progress": False} | options.pop("config", {})
        model = smo.fit(data, preset=request.param, config=config, **options)
        for slot in ("X_intrinsic", "X_spatial", "X_niche"):
            assert np.isfinite(data.obsm[slot]).all()
        assert read_fit(data).record.set_aside == model.set_aside
        effects = smo.spatial_effects(data, "rna", covariates=options.get("labels_key") and [options["labels_key"]])
        assert effects.table["pval"].between(0, 1).mean() > 0.8
        assert not np.isinf(effects.values().to_numpy()).any()
        return model.set_aside, effects

    return fit_and_estimate


def zeroed(adata, rows=slice(0), columns=slice(0)):
    values = adata.X.toarray()
    values[rows], values[:, columns] = 0, 0
    adata.X = sparse.csr_matrix(values)


def test_empty_cells(mdata, run):
    for adata in mdata.mod.values():
        zeroed(adata, rows=slice(3))
    zeroed(mdata["atac"], rows=slice(5))
    counts, effects = run(mdata)
    assert [counts[f"cells empty or absent in {key}"] for key in mdata.mod] == [3, 5, 3]
    assert effects.values().isna().all(axis=1).tolist() == [True] * 3 + [False] * 297


def test_all_zero_features(mdata, run):
    for adata in mdata.mod.values():
        zeroed(adata, columns=slice(2))
    counts, effects = run(mdata)
    assert [counts[f"all-zero features in {key}"] for key in mdata.mod] == [2, 2, 2]
    assert effects.table["pval"].isna().tolist() == [True] * 2 + [False] * 28


def test_cells_without_coordinates(mdata, run):
    mdata.obsm["spatial"][:4, 0], mdata.obsm["spatial"][4] = np.nan, np.inf
    counts, effects = run(mdata)
    assert counts["cells without coordinates"] == 5
    graph = mdata.obsp["simvi_mo_connectivities"]
    assert graph[:5].nnz == graph[:, :5].nnz == 0
    assert len(np.unique(mdata.obsm["X_intrinsic"][:5], axis=0)) == 5
    assert effects.values().isna().all(axis=1).tolist() == [True] * 5 + [False] * 295


def test_cells_without_labels_library_or_batch(mdata, run):
    mdata.obs["day"] = np.arange(300) % 2.0
    for key, n_missing in {"cell_type": 40, "section": 3, "day": 7}.items():
        mdata.obs.loc[mdata.obs_names[:n_missing], key] = np.nan
    counts, _ = run(mdata, labels_key="cell_type", library_key="section", batch_key="day")
    assert [counts[f"cells without a {what}"] for what in ("label", "library", "batch")] == [40, 3, 7]


@pytest.mark.parametrize("n_piled", [15, 200])
def test_cells_at_one_position(mdata, run, n_piled):
    mdata.obsm["spatial"][:n_piled] = mdata.obsm["spatial"][0]
    counts, _ = run(mdata)
    assert counts["cells at the position of another"] == n_piled - 1


@pytest.mark.parametrize("config", [{}, {"graph": "delaunay"}, {"graph": "radius", "radius": 30}], ids=str)
def test_sections_smaller_than_a_neighbourhood(mdata, run, config):
    mdata.obs["section"] = ["lone", "pair", "pair", *["five"] * 5, *["large"] * 292]
    counts, _ = run(mdata, library_key="section", config=config)
    assert counts["cells without neighbours"] >= 1
    cell, neighbour = mdata.obsp["simvi_mo_connectivities"].nonzero()
    assert (mdata.obs["section"].to_numpy()[cell] == mdata.obs["section"].to_numpy()[neighbour]).all()


def test_a_batch_and_a_label_of_one_cell(mdata, run):
    mdata.obs["day"], mdata.obs["kind"] = ["a"] + ["b"] * 299, ["x"] * 299 + ["y"]
    assert run(mdata, batch_key="day", labels_key="kind")[1].values()[1:-1].notna().all(axis=None)


def test_a_last_minibatch_of_one_cell(mdata, run):
    mdata = mdata[:257].copy()
    mdata.obsm["spatial"][-1] = np.nan  # which gives it a tile of its own
    counts, _ = run(mdata, config={"batch_size": 32, "epochs": 1, "validation_share": 0})
    assert counts["cells without coordinates"] == 1


def test_the_smallest_input(mdata):
    adata = mdata["rna"][:20, :3].copy()
    smo.fit(adata, config={"epochs": 2})
    assert np.isfinite(adata.obsm["X_niche"]).all()


def test_a_stray_position(mdata, run):
    mdata.obsm["spatial"][0] = -1e12
    assert run(mdata)[0]["cells without neighbours"] == 1


def test_cells_on_a_line(mdata, run):
    mdata.obsm["spatial"] = np.column_stack([np.arange(300), np.zeros(300, int)])
    assert "cells without neighbours" not in run(mdata)[0]


def test_fractional_counts(mdata, run):
    mdata["rna"].X.data *= np.random.default_rng(0).beta(8, 1, mdata["rna"].X.nnz)
    assert run(mdata)[1].values().notna().all(axis=None)


def test_cells_that_lack_a_modality(run):
    mdata = smo.datasets.simulate(300, 30, 60, n_proteins=0, missing=0.3)
    assert run(mdata)[0]["cells empty or absent in atac"] == 90
    unmeasured = smo.spatial_effects(mdata, "atac").values().isna().all(axis=1)
    assert unmeasured.tolist() == (~mdata.obs_names.isin(mdata["atac"].obs_names)).tolist()


@pytest.mark.parametrize(
    ("file", "reason", "count"),
    [
        ("osmfish_cortex.h5ad", "cells at the position of another", 476),
        ("cosmx_rna_stains.h5mu", "cells without a label", 1),
    ],
)
def test_real_oddities(real_data, file, reason, count):
    data = smo.io.read(real_data / file)
    assert smo.fit(data, labels_key="cell_type", config={"epochs": 1}).set_aside[reason] == count
    assert smo.spatial_effects(data, "rna").table["pval"].notna().mean() > 0.9


def test_a_subset_in_which_a_modality_has_no_cell():
    mdata = smo.datasets.simulate(300, 30, 60, n_proteins=0, missing=0.3)
    for adata in mdata.mod.values():
        adata.obs["kind"] = mdata.obs["cell_type"]
    model = smo.fit(mdata, config={"epochs": 1, "progress": False})
    part = mdata[~mdata.obs_names.isin(mdata["atac"].obs_names)].copy()
    assert smo.spatial_effects(part, "rna", covariates="kind").table["pval"].notna().any()
    assert smo.tl.shuffled_control(part, "rna").table["pval"].notna().any()
    with pytest.raises(smo.InputError, match="'atac' has none of these cells"):
        smo.spatial_effects(part, "atac")
    assert np.isfinite(model.transform(part).obsm["X_intrinsic"]).all()
