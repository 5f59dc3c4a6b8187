import mudata
import numpy as np
import pandas as pd
import pyfaidx
import pytest
from scipy import stats
from scipy.spatial import KDTree

import simvi_mo as smo
from simvi_mo.datasets import simulate, simulate_genome
from simvi_mo.datasets.assay import _negative_binomial


def rna_only(n_cells=3000, **options):
    return simulate(n_cells, 200, 0, n_proteins=0, **options)["rna"]


def within_type(values, adata):
    values = pd.DataFrame(np.asarray(values))
    return (values - values.groupby(adata.obs["cell_type"].to_numpy()).transform("mean")).to_numpy()


def expression(adata):
    counts = adata.X.toarray()
    totals = counts.sum(1, keepdims=True)
    return within_type(np.log1p(counts / totals * np.median(totals)), adata)


def z_scores(adata):
    """Causes × features, standard normal where a cause does not act."""
    causes = stats.zscore(within_type(adata.obsm["true_causes"], adata))
    products = causes[:, :, None] * expression(adata)[:, None, :]
    return products.sum(0) / np.sqrt((products**2).sum(0))


@pytest.fixture(scope="module")
def mdata():
    return simulate()


def test_default_layout_survives_writing(mdata, tmp_path):
    assert {name: adata.shape for name, adata in mdata.mod.items()} == {
        "rna": (3000, 300), "atac": (3000, 2000), "protein": (3000, 20),
    }  # fmt: skip
    assert mdata["atac"].var_names[0] == "chr1:200-700"
    mdata.copy().write(tmp_path / "tissue.h5mu")
    reread = mudata.read_h5mu(tmp_path / "tissue.h5mu")
    assert reread.obs[["cell_type", "region", "section"]].nunique().tolist() == [6, 4, 1]
    assert list(reread.uns["true_causes"]) == ["field", "vessel", "contact", "chromatin"]
    assert reread.obsm["true_intrinsic"].shape == (3000, 9)


def test_seed_fixes_each_modality_whatever_the_others(mdata):
    assert (simulate(n_peaks=0)["rna"].X != mdata["rna"].X).nnz == 0
    assert (simulate(n_peaks=0, seed=1)["rna"].X != mdata["rna"].X).nnz > 0


@pytest.mark.parametrize("mean", [0.05, 2, 60])
def test_counts_are_negative_binomial(mean):
    drawn = _negative_binomial(np.random.default_rng(0), np.full((400, 500), mean, np.float32), 4).toarray().ravel()
    values = np.arange(drawn.max() + 1)
    observed = np.bincount(drawn.astype(int)).cumsum() / len(drawn)
    np.testing.assert_allclose(observed, stats.nbinom(4, 4 / (4 + mean)).cdf(values), atol=0.004)


@pytest.mark.parametrize("name", ["rna", "atac", "protein"])
def test_only_marked_features_respond(mdata, name):
    adata = mdata[name]
    z, spatial = z_scores(adata), adata.var["is_spatial"].to_numpy()
    assert spatial.mean() == 0.2
    assert np.abs(z[:, ~spatial]).max() < 5
    assert z[:, ~spatial].std() < 1.25
    own = z[pd.Index(adata.uns["true_causes"]).get_indexer(adata.var["true_cause"][spatial]), spatial]
    assert np.median(own * np.sign(adata.var["true_slope"][spatial])) > 5


def test_true_effects_are_what_the_counts_show(mdata):
    rna = mdata["rna"]
    effect, seen = rna.obsm["true_effect"], expression(rna)[:, rna.var["is_spatial"]]
    assert 0.75 < (effect * seen).sum() / (effect**2).sum() < 1.1
    np.testing.assert_allclose(within_type(effect, rna), effect, atol=1e-5)
    assert "true_effect" not in rna_only(100, store_effects=False).obsm


def test_nothing_responds_at_strength_zero():
    rna = rna_only(strength=0)
    assert not rna.var["is_spatial"].any()
    assert np.abs(z_scores(rna)).max() < 4.5


def test_sections_have_own_frames_and_batch_effects():
    gaps = []
    for batch_effect in (0, 0.5):
        rna = rna_only(n_sections=3, batch_effect=batch_effect, strength=0)
        sections = rna.obs["section"].to_numpy()
        assert (pd.DataFrame(rna.obsm["spatial"]).groupby(sections).min() == 0).all(axis=None)
        gaps.append(pd.DataFrame(expression(rna)).groupby(sections).mean().std().mean())
    assert gaps[1] > 5 * gaps[0]


def neighbour_of(adata):
    return KDTree(adata.obsm["spatial"]).query(adata.obsm["spatial"], 2)[1][:, 1]


def test_depth_drifts_only_when_asked():
    def smoothness(rna):
        depth = np.log(np.asarray(rna.X.sum(1)).ravel())
        return np.corrcoef(depth, depth[neighbour_of(rna)])[0, 1]

    assert abs(smoothness(rna_only())) < 0.1
    assert smoothness(rna_only(depth_drift=0.5)) > 0.5


def test_patchy_types_sit_together():
    def alike(rna):
        types = rna.obs["cell_type"].to_numpy()
        return np.mean(types == types[neighbour_of(rna)])

    assert alike(rna_only(patchy=True)) > alike(rna_only()) + 0.2


def test_condition_changes_the_effects_of_known_genes_only():
    rna = rna_only(6000, n_patients=6, patient_effect=0, condition_effect=1)
    assert rna.obs.groupby("condition", observed=True)["patient"].nunique().tolist() == [3, 3]
    size = pd.DataFrame(rna.obsm["true_effect"]).groupby(rna.obs["condition"].to_numpy()).std()
    ratio = (size.loc["treated"] / size.loc["control"]).to_numpy()
    differs = rna.var.loc[rna.var["is_spatial"], "differs_by_condition"].to_numpy()
    assert np.median(ratio[differs]) > 1.6
    assert np.abs(ratio[~differs] - 1).max() < 0.2


def test_patients_differ_in_baseline_and_effect_size():
    spreads = []
    for patient_effect in (0, 0.4):
        rna = rna_only(6000, n_patients=6, patient_effect=patient_effect)
        patients = rna.obs["patient"].to_numpy()
        assert not rna.var["differs_by_condition"].any()
        sizes = np.log(pd.DataFrame(rna.obsm["true_effect"]).groupby(patients).std())
        spreads.append([pd.DataFrame(expression(rna)).groupby(patients).mean().std().mean(), sizes.std().mean()])
    assert (np.divide(spreads[1], spreads[0]) > 3).all()


def test_clone_is_compact_unlabelled_and_distinct():
    rna = rna_only(clone=True, strength=0)
    clone = rna.obs["is_clone"].to_numpy()
    assert set(rna.obs["cell_type"][clone]) == {"epithelial"}
    assert clone[neighbour_of(rna)][clone].mean() > 0.9
    assert (np.abs(expression(rna)[clone].mean(0)) > 0.3).sum() > 10


def test_spill_over_moves_counts_to_close_cells():
    clean, spilt = rna_only(), rna_only(spill_over=0.1)
    np.testing.assert_array_equal(clean.X.sum(0), spilt.X.sum(0))
    before, after = clean.X.toarray(), spilt.X.toarray()
    nearest = KDTree(clean.obsm["spatial"]).query(clean.obsm["spatial"], 4)[1][:, 1:]
    received = np.zeros_like(before)
    for receiver in nearest.T:
        np.add.at(received, receiver, before / 3)
    weights = np.linalg.lstsq(np.column_stack([before.ravel(), received.ravel()]), after.ravel(), rcond=None)[0]
    np.testing.assert_allclose(weights, [0.9, 0.1], atol=0.005)


def test_missing_cells_keep_their_rows_in_the_mudata():
    mdata = simulate(500, 30, 50, missing=0.2)
    assert [mdata.n_obs, *(adata.n_obs for adata in mdata.mod.values())] == [500, 500, 400, 400]
    rows = mdata.obs_names.get_indexer(mdata["atac"].obs_names)
    np.testing.assert_array_equal(mdata.obsm["spatial"][rows], mdata["atac"].obsm["spatial"])


@pytest.mark.parametrize(
    "options", [{"n_genes": 0, "n_peaks": 0, "n_proteins": 0}, {"n_cells": 20, "n_sections": 3}, {"missing": 10}]
)
def test_impossible_options_are_refused(options):
    with pytest.raises(smo.InputError, match="Give"):
        simulate(**options)


def test_motif_is_planted_in_peaks_that_the_chromatin_cause_opens(mdata, tmp_path):
    genome = pyfaidx.Fasta(simulate_genome(mdata, tmp_path / "genome.fa", "MA0035.4"))
    var = mdata["atac"].var
    places = var.index.str.split("[:-]", regex=True)
    sequences = pd.Series([str(genome[name][int(start) : int(end)]) for name, start, end in places], var.index)
    assert (sequences.str.len() == 500).all()
    has_site = sequences.str.contains("CT[AT]ATCT|AGAT[AT]AG")
    opens = (var["true_cause"] == "chromatin") & (var["true_slope"] > 0)
    assert has_site[opens].mean() > 0.7
    assert has_site[~opens].mean() < 0.25


def test_genome_needs_peaks_and_a_real_motif(mdata, tmp_path):
    with pytest.raises(smo.InputError, match="no simulated peaks"):
        simulate_genome(mdata["rna"], tmp_path / "genome.fa")
    with pytest.raises(smo.InputError, match="JASPAR"):
        simulate_genome(mdata, tmp_path / "genome.fa", "CTCF")
    assert not list(tmp_path.iterdir())
