import anndata as ad
import numpy as np
import pandas as pd
import pytest
from mudata import MuData
from scipy import sparse

import simvi_mo as smo
from simvi_mo import InputError


def counts(log_rates, depth, seed=0, **obs):
    """Draw cells × 600 overdispersed counts; `log_rates` is added to each feature's baseline."""
    rng = np.random.default_rng(seed)
    mean = np.exp(rng.normal(-2, 1, 600) + log_rates) * (depth * rng.lognormal(0, 0.3, len(depth)))[:, None]
    table = pd.DataFrame(obs, index=[f"cell{i}" for i in range(len(depth))])
    return ad.AnnData(sparse.csr_matrix(rng.poisson(rng.gamma(3, mean / 3)), dtype=np.float32), table)


def called(table):
    return (table["qval"] < 0.05).to_numpy()


SIDE = np.arange(1200) % 2
CHANGED = np.arange(600) < 30


@pytest.fixture(scope="module")
def adata():
    return counts(np.outer(SIDE, CHANGED) * np.log(2), np.ones(1200), state=SIDE, half=np.arange(1200) < 600)


def test_finds_a_twofold_change_and_leaves_the_data_alone(adata):
    before = adata.copy()
    table = smo.tl.differential(adata, groupby="state", group="1")
    assert called(table)[CHANGED].mean() > 0.7
    assert called(table)[~CHANGED].mean() < 0.02
    assert table["log2fc"][CHANGED].median() == pytest.approx(1, abs=0.2)
    assert table.index.equals(adata.var_names)
    assert (adata.X != before.X).nnz == 0
    assert adata.obs.equals(before.obs)


@pytest.mark.parametrize("binary", [False, True])
@pytest.mark.parametrize("n_shallow", [600, 20])
def test_depth_alone_gives_no_calls_even_if_cell_types_differ_in_depth(binary, n_shallow):
    kind, shallow = np.arange(1200) % 3, np.arange(1200) < n_shallow
    profiles = np.random.default_rng(1).normal(0, 0.8, (3, 600))
    adata = counts(profiles[kind], 2.0**kind * np.where(shallow, 0.5, 1), shallow=shallow)
    adata.X = (adata.X > 0) if binary else adata.X
    assert called(smo.tl.differential(adata, groupby="shallow", group=True)).mean() <= 0.01


def test_binary_values_keep_a_real_change_between_groups_of_unequal_depth():
    adata = counts(np.outer(SIDE, CHANGED) * np.log(3), np.where(SIDE, 1, 0.6), state=SIDE)
    adata.X = adata.X > 0
    found = called(smo.tl.differential(adata, groupby="state", group=1))
    assert found[CHANGED].mean() > 0.7
    assert found[~CHANGED].mean() < 0.01


@pytest.mark.parametrize("stored", [False, True])
@pytest.mark.parametrize("real", [False, True])
def test_clusters_of_the_lsi_differ_only_if_there_is_something_to_find(real, stored):
    from sklearn.cluster import KMeans

    profiles = np.random.default_rng(1).normal(0, 0.2 * real, (2, 600))
    adata = counts(profiles[np.arange(2400) % 2], np.ones(2400))
    plugin = smo.modality("atac", n_components=20)
    plugin.fit(adata, 0)
    lsi = plugin.lsi(adata)[:, 1:]
    adata.obsm = {"X_lsi": lsi} if stored else {}
    adata.obs["cluster"] = KMeans(2, n_init=1, random_state=0).fit_predict(lsi)
    table = smo.tl.differential(adata, groupby="cluster", group=1)
    unguarded = called(smo.tl.differential(adata, groupby="cluster", group=1, check_noise=False)).mean()
    assert unguarded > 0.05
    assert ("noise" in table.attrs["adjusted_for"]) != real
    assert called(table).mean() == pytest.approx(unguarded if real else 0, abs=0.005)


def test_a_covariate_removes_its_confounding():
    batch = np.where(np.random.default_rng(0).random(1200) < 0.8, SIDE, 1 - SIDE)
    adata = counts(np.outer(batch, CHANGED) * 1.5, np.ones(1200), state=SIDE, batch=batch.astype(str), dose=batch * 0.1)
    assert called(smo.tl.differential(adata, groupby="state", group=1)).sum() > 20
    for key in ("batch", "dose"):
        assert called(smo.tl.differential(adata, groupby="state", group=1, covariates=key)).sum() <= 1


@pytest.mark.parametrize("paired", [False, True])
def test_pseudobulk_ignores_noise_between_samples_and_keeps_real_changes(paired):
    unit = np.arange(1200) % 8
    log_rates = np.random.default_rng(1).normal(0, 0.35, (8, 600))[unit] + np.outer(SIDE, CHANGED) * 1.5
    adata = counts(log_rates, np.full(1200, 4), state=SIDE, sample=unit // 2 if paired else unit)
    by_cell = smo.tl.differential(adata, groupby="state", group=0)
    by_sample = smo.tl.differential(adata, groupby="state", group=0, sample_key="sample")
    assert called(by_cell)[~CHANGED].mean() > 0.3
    assert called(by_sample)[~CHANGED].mean() < 0.02
    assert (by_sample["pval"][CHANGED] < 0.05).mean() > 0.8


def test_storage_and_order_do_not_matter(adata, tmp_path):
    expected = smo.tl.differential(adata, groupby="state", group=1)
    adata.write_h5ad(tmp_path / "a.h5ad")
    backed = ad.read_h5ad(tmp_path / "a.h5ad", backed="r")
    layered = ad.AnnData(adata.X.log1p(), adata.obs, layers={"counts": adata.X.tocsc()})
    for same in (ad.AnnData(adata.X.toarray().astype(np.uint8), adata.obs), layered, backed):
        pd.testing.assert_frame_equal(smo.tl.differential(same, groupby="state", group=1), expected)
    backed.file.close()
    other = ad.AnnData(
        np.ones((1201, 1)), pd.DataFrame(index=["extra", *adata.obs_names[::-1]]), pd.DataFrame(index=["g"])
    )
    mdata = MuData({"rna": other, "atac": adata.copy()})
    pd.testing.assert_frame_equal(smo.tl.differential(mdata, "atac", groupby="state", group=1), expected)


def test_selections_equal_a_subset(adata):
    expected = smo.tl.differential(adata[:600], groupby="state", group=1)
    for cells in ({"half": True}, adata.obs["half"], adata.obs["half"][::-1], adata.obs_names[:600]):
        pd.testing.assert_frame_equal(smo.tl.differential(adata, groupby="state", group=1, cells=cells), expected)
    labelled = adata.copy()
    for outside, reference in ((2, 0), (np.nan, None)):
        labelled.obs["state"] = adata.obs["state"].where(adata.obs["half"], outside)
        found = smo.tl.differential(labelled, groupby="state", group="1", reference=reference)
        pd.testing.assert_frame_equal(found, expected)


def test_empty_features_are_untested_and_empty_cells_left_out(adata):
    values = adata.X.toarray()
    values[:, 0] = values[:2] = 0
    table = smo.tl.differential(ad.AnnData(values, adata.obs), groupby="state", group=1)
    assert table["pval"].isna().tolist() == [True] + [False] * 599
    assert table.attrs["n_group"] == 599


def test_log_normalised_and_scaled_values(adata):
    values = adata.X.toarray()
    logged = np.log1p(values / values.sum(1, keepdims=True) * 1e4)
    table = smo.tl.differential(ad.AnnData(logged, adata.obs), groupby="state", group=1)
    assert table["log2fc"][CHANGED].median() == pytest.approx(1, abs=0.2)
    table = smo.tl.differential(ad.AnnData(logged - logged.mean(0), adata.obs), groupby="state", group=1)
    assert table["log2fc"].isna().all()
    assert called(table)[CHANGED].mean() > 0.5


def test_the_papers_test_is_scanpys(adata):
    import scanpy as sc

    reference = adata.copy()
    reference.obs["state"] = reference.obs["state"].astype(str).astype("category")
    sc.pp.normalize_total(reference, target_sum=reference.X.sum() / reference.n_obs)
    sc.pp.log1p(reference)
    sc.tl.rank_genes_groups(reference, "state")
    expected = sc.get.rank_genes_groups_df(reference, "1").set_index("names").loc[adata.var_names]
    table = smo.tl.differential(adata, groupby="state", group=1, method="t-test")
    np.testing.assert_allclose(table["score"], expected["scores"], atol=1e-3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"groupby": "stat"}, "Did you mean 'state'"),
        ({"group": 5}, "not in obs"),
        ({"reference": [0, 1]}, "overlap"),
        ({"covariates": ["state"]}, "tells the two groups apart"),
        ({"cells": ["cell0", "cell1"]}, "each needs 3"),
        ({"cells": [True, False]}, "mask has 2"),
        ({"sample_key": "state"}, "two or more on each side"),
        ({"method": "wilcoxon", "covariates": "half"}, "cannot adjust"),
        ({"layer": "raw"}, "not in layers"),
        ({"adjust_identity": True}, "fit"),
    ],
)
def test_bad_options(adata, options, message):
    with pytest.raises(InputError, match=message):
        smo.tl.differential(adata, **{"groupby": "state", "group": 1, **options})


def test_lineage_peaks_replicate_between_bone_marrow_samples(real_data):
    adata = ad.read_h5ad(real_data / "scatac_bonemarrow.h5ad")
    first, second = (
        smo.tl.differential(adata, groupby="cell_type", group="17_B", reference="22_CD4.M", cells={"sample": sample})
        for sample in adata.obs["sample"].unique()
    )
    assert called(first).sum() > 200
    assert ((second["pval"] < 0.05) & (first["score"] * second["score"] > 0))[called(first)].mean() > 0.8
