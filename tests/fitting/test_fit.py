"""What `fit` learns, on tissue with known truth."""

import numpy as np
import pytest
import torch
from scipy import sparse
from sklearn.cluster import KMeans
from sklearn.linear_model import LinearRegression
from sklearn.metrics import adjusted_rand_score

import simvi_mo as smo
from simvi_mo._utils.arrays import demean, level_means
from simvi_mo.fitting.embedding import embed
from simvi_mo.fitting.new_data import match_sources, prepare_new_cells

QUICK = {"epochs": 2, "progress": False}
SLOTS = ["X_intrinsic", "X_spatial", "X_niche"]


def explained(values, targets):
    return 1 - (targets - LinearRegression().fit(values, targets).predict(values)).var(0) / targets.var(0)


def agreement(values, labels):
    return adjusted_rand_score(labels, KMeans(labels.nunique(), n_init=5, random_state=0).fit_predict(values))


def test_causes_go_to_the_spatial_embedding_and_types_to_the_intrinsic(trained):
    causes = trained.obsm["true_causes"]
    assert explained(trained.obsm["X_spatial"], causes).min() > 0.7
    within_type = demean(causes, trained.obs["cell_type"].cat.codes.to_numpy())
    assert explained(trained.obsm["X_intrinsic"], within_type).mean() < 0.05
    assert agreement(trained.obsm["X_intrinsic"], trained.obs["cell_type"]) > 0.95
    assert agreement(trained.obsm["X_niche"], trained.obs["region"]) > 0.75
    assert trained["atac"].obsm["X_lsi"].shape == (trained.n_obs, 50)


def test_diagnostics_pass_a_good_fit_and_report_shares(trained_model):
    diagnostics = trained_model.diagnostics()
    assert diagnostics.ok
    assert diagnostics.surroundings_z > 4
    for shares in diagnostics.modality_shares.values():
        assert sum(shares.values()) == pytest.approx(1)
        assert min(shares.values()) > 0.02


def test_diagnostics_notice_that_nothing_is_spatial():
    adata = smo.datasets.simulate(1000, 60, 0, n_proteins=0, strength=0)["rna"].copy()
    assert "Surroundings do not predict" in smo.fit(adata, config={"progress": False}).diagnostics().verdict


def test_cells_group_by_type_when_a_region_lacks_a_modality():
    mdata = smo.datasets.simulate(1500, 150, 1000, n_proteins=0)
    mdata["rna"].X = sparse.diags((mdata.obs["region"] != "rim").to_numpy(np.float32)) @ mdata["rna"].X
    smo.fit(mdata, config={"progress": False})
    assert agreement(mdata.obsm["X_intrinsic"], mdata.obs["cell_type"]) > 0.8


def test_a_new_batch_with_fewer_genes_lands_on_its_cell_types():
    whole = smo.datasets.simulate(1800, 100, 0, n_proteins=0, n_sections=3, batch_effect=0.5)["rna"]
    new = whole.obs["section"] == "section3"
    known, mapped = whole[~new].copy(), whole[new, 5:].copy()
    smo.fit(known, library_key="section", config={"progress": False}).transform(mapped)
    centres = level_means(known.obsm["X_intrinsic"], known.obs["cell_type"].cat.codes.to_numpy()).T
    nearest = np.square(mapped.obsm["X_intrinsic"][:, :, None] - centres).sum(1).argmin(1)
    assert np.mean(nearest == mapped.obs["cell_type"].cat.codes) > 0.95


def test_labels_pull_cells_apart(small_tissue):
    adata = small_tissue["rna"].copy()
    values = adata.X[:, np.asarray(adata.X.mean(0)).argmax()].toarray().ravel()
    adata.obs["high"] = values > np.median(values)
    scores = []
    for labels_key in (None, "high"):
        smo.fit(adata, labels_key=labels_key, config={"epochs": 40, "progress": False})
        scores.append(explained(adata.obsm["X_intrinsic"], adata.obs["high"].to_numpy(float)))
    assert scores[1] > scores[0] + 0.03


@pytest.mark.parametrize("preset", ["default", "paper"])
def test_a_tiled_pass_equals_the_whole_graph(small_tissue, preset):
    mdata = small_tissue.copy()
    model = smo.fit(mdata, preset=preset, config=QUICK)
    prepared = prepare_new_cells(model, mdata, match_sources(model, mdata, None), False, {})
    tiled, whole = (embed(model.network, prepared, torch.device("cpu"), size) for size in (17, mdata.n_obs))
    np.testing.assert_allclose(np.hstack(tiled), np.hstack(whole), atol=1e-4)


def test_the_seed_fixes_the_result(small_tissue, small_fitted):
    again, other = small_tissue.copy(), small_tissue.copy()
    smo.fit(again, config=QUICK | {"epochs": 3})
    smo.fit(other, config=QUICK | {"epochs": 3}, seed=1)
    for slot in SLOTS:
        np.testing.assert_array_equal(again.obsm[slot], small_fitted.obsm[slot])
        assert not np.allclose(other.obsm[slot], small_fitted.obsm[slot])


def test_the_seed_fixes_the_result_of_large_batches(small_tissue):
    first, second = small_tissue.copy(), small_tissue.copy()
    for mdata in (first, second):
        smo.fit(mdata, preset="paper", config={"epochs": 8, "progress": False})
    np.testing.assert_array_equal(first.obsm["X_intrinsic"], second.obsm["X_intrinsic"])


def test_the_callers_torch_modes_do_not_matter(small_tissue, small_fitted):
    mdata = small_tissue.copy()
    torch.set_default_dtype(torch.float64)
    try:
        with torch.inference_mode():
            smo.fit(mdata, config=QUICK | {"epochs": 3}).transform(mdata)
            values = smo.spatial_effects(mdata, "rna").values()
        assert torch.get_default_dtype() == torch.float64
    finally:
        torch.set_default_dtype(torch.float32)
    np.testing.assert_allclose(values, smo.spatial_effects(small_fitted, "rna").values(), atol=1e-3)


def test_identity_ignores_position_and_the_spatial_state_ignores_the_cell(small_model, small_fitted):
    moved, altered = small_fitted.copy(), small_fitted.copy()
    moved.obsm["spatial"] = moved.obsm["spatial"][::-1].copy()
    small_model.transform(moved)
    np.testing.assert_allclose(moved.obsm["X_intrinsic"], small_fitted.obsm["X_intrinsic"], atol=1e-4)
    assert not np.allclose(moved.obsm["X_spatial"], small_fitted.obsm["X_spatial"], atol=0.1)

    altered["rna"].X = altered["rna"].X[[1, *range(1, altered.n_obs)]]
    small_model.transform(altered)
    np.testing.assert_allclose(altered.obsm["X_spatial"][0], small_fitted.obsm["X_spatial"][0], atol=1e-4)


@pytest.mark.parametrize("config", [{}, {"attention": True}, {"self_query": True}])
def test_attention_is_a_distribution_over_the_neighbours(small_tissue, config):
    mdata = small_tissue.copy()
    weights = smo.fit(mdata, "rna", config=QUICK | config).attention(mdata)
    assert ((weights > 0) != (mdata.obsp["simvi_mo_connectivities"] > 0)).nnz == 0
    np.testing.assert_allclose(weights.sum(1), 1, rtol=1e-5)
    assert (weights.max(1).toarray() * weights.getnnz(1)[:, None] > 1.001).any() == bool(config)


def test_the_paper_preset_trains_on_rna_and_keeps_lsi_as_an_outcome(small_tissue):
    mdata = small_tissue.copy()
    model = smo.fit(mdata, preset="paper", config=QUICK | {"penalty": "mi"})
    assert list(model.modalities)[: model.n_trained] == ["rna"]
    assert model.modalities["rna"].n_top_genes is model.config.max_gradient_norm is None
    effects = smo.spatial_effects(mdata, "atac:X_lsi")
    assert effects.params["mode"] == "individual"
    assert np.isfinite(effects.values()).all(axis=None)


def test_key_added_keeps_fits_apart(small_fitted):
    mdata = small_fitted.copy()
    smo.fit(mdata, "rna", key_added="b", config=QUICK)
    np.testing.assert_array_equal(mdata.obsm["X_spatial"], small_fitted.obsm["X_spatial"])
    first, second = (smo.spatial_effects(mdata, "rna", fit_key=key).table["pval"] for key in (None, "b"))
    assert not np.allclose(first, second)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("preset", ["default", "paper"])
def test_cuda_matches_the_cpu(small_tissue, preset):
    on_gpu, on_cpu = small_tissue.copy(), small_tissue.copy()
    model = smo.fit(on_gpu, preset=preset, config=QUICK, device="cuda")
    model.transform(on_cpu, device="cpu")
    np.testing.assert_allclose(*(model.predict(on_cpu, "rna", device=each) for each in ("cuda", "cpu")), rtol=1e-2)
    for slot in SLOTS:
        np.testing.assert_allclose(on_gpu.obsm[slot], on_cpu.obsm[slot], atol=1e-2)


@pytest.mark.parametrize(
    ("file", "options"),
    [
        ("starmap_mpfc.h5ad", {"library_key": "section"}),
        ("cosmx_rna_stains.h5mu", {}),
        ("spots_spleen_protein.h5ad", {"modalities": "protein"}),
    ],
)
def test_real_tissue(real_data, file, options):
    data = smo.io.read(real_data / file)
    smo.fit(data, config={"progress": False}, **options)
    assert all(np.isfinite(data.obsm[slot]).all() for slot in SLOTS)
    assert smo.spatial_effects(data, "rna" if file.endswith("mu") else None).table["pval"].min() < 1e-3
