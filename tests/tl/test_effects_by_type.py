"""Responses of a few features in one type, beside subtypes, small sections and separate pieces of tissue."""

import numpy as np
import pandas as pd
import pytest
from anndata import AnnData
from scipy import sparse
from scipy.spatial import KDTree

import simvi_mo as smo

QUICK = {"epochs": 2, "progress": False}
N = 3000


def mixed_cells(n_cells=N, n_types=3, seed=0):
    """Give types, expected counts and positions that have nothing to do with each other."""
    rng = np.random.default_rng(seed)
    kind, programs = rng.integers(0, n_types, n_cells), rng.normal(size=(n_cells, 3)) @ rng.normal(0, 0.2, (3, 80))
    return (
        kind,
        np.exp(rng.normal(0.5, 0.8, (n_types, 80))[kind] + programs),
        rng.uniform(0, n_cells**0.5, (n_cells, 2)),
    )


def measured(kind, mean, xy):
    adata = AnnData(sparse.csr_matrix(np.random.default_rng(1).poisson(mean).astype("f")), obsm={"spatial": xy})
    adata.obs["type"] = pd.Categorical.from_codes(kind, list("ABC")[: kind.max() + 1])
    return adata


def responses(effects):
    return set(effects.by_type.query("call == 'response'")[["feature", "cell_type"]].itertuples(False, None))


@pytest.fixture(scope="module")
def planted():
    """Gene 0 follows a field in A, gene 1 the neighbours of type C in B, and gene 2 both in A."""
    kind, mean, xy = mixed_cells()
    field = np.sin(xy[:, 0] / 5) * np.cos(xy[:, 1] / 7) * 2
    near = (kind[KDTree(xy).query(xy, 19)[1][:, 1:]] == 2).mean(1)
    near = (near - near.mean()) / near.std()
    truth = 0.3 * np.column_stack([field * (kind == 0), near * (kind == 1), (field + near) * (kind == 0)])
    mean[:, :3] = 3 * np.exp(truth)
    adata = measured(kind, mean, xy)
    smo.fit(adata, labels_key="type", config=QUICK)
    return adata, smo.spatial_effects(adata), truth


def test_one_gene_in_one_type_is_found_with_its_pattern(planted):
    _, effects, truth = planted
    assert responses(effects) == {("0", "A"), ("1", "B"), ("2", "A")}
    assert set(effects.table.query("call == 'response'").index) == {"0", "1", "2"}
    assert (effects.values(["0", "1", "2"]).corrwith(pd.DataFrame(truth, effects.cells, list("012"))) > 0.85).all()


def test_the_tables_agree_with_each_other_and_with_the_values(planted):
    adata, effects, _ = planted
    by_type = effects.by_type.set_index(["feature", "cell_type"])
    assert len(by_type) == 3 * 80
    assert by_type.loc["0", "n_cells"].to_dict() == adata.obs["type"].value_counts().to_dict()
    assert ((by_type["call"] == "none") == (by_type["qval"] >= 0.05)).all()
    assert list(effects.cell_types) == list(adata.obs["type"])
    assert 0 < by_type.loc[("0", "A"), "identity_share"] < 0.7  # one gene's response partly enters the embedding
    values, in_a = effects.values("0")["0"], adata.obs["type"] == "A"
    assert abs(values[in_a].mean()) < 1e-3
    logs = np.log1p(adata.to_df()["0"] / adata.to_df().sum(axis=1) * adata.to_df().sum(axis=1).median())
    assert by_type.loc[("0", "A"), "r2_spatial"] == pytest.approx(values[in_a].var() / logs[in_a].var(), rel=0.15)


def test_a_lone_arbitrary_feature_has_a_genes_power(planted):
    adata, effects, _ = planted
    counts = adata.to_df()
    alone = smo.spatial_effects(adata, np.log1p(counts["1"] / counts.sum(axis=1) * counts.sum(axis=1).median()))
    expected = effects.by_type.query("feature == '1'")["pval"]
    np.testing.assert_allclose(np.log(alone.by_type["pval"]), np.log(expected), rtol=0.02, atol=0.02)


def test_patterns_are_saved_and_computed_for_any_selection(planted, tmp_path):
    effects = planted[1]
    effects.save(tmp_path / "effects")
    loaded = smo.load_effects(tmp_path / "effects")
    pd.testing.assert_frame_equal(loaded.by_type, effects.by_type)
    pd.testing.assert_series_equal(loaded.cell_types, effects.cell_types)
    expected = effects.values().iloc[[9, 4, 9], [2, 0, 2]]
    pd.testing.assert_frame_equal(loaded.values([2, 0, 2], [9, 4, 9]), expected, atol=1e-5)
    first_axis = np.linalg.svd(effects.values(), full_matrices=False)[0][:, 0]
    assert abs(np.corrcoef(loaded.embedding(2)["PC0"], first_axis)[0, 1]) > 0.999


def test_by_and_identity_groups_stand_in_for_labels(planted):
    adata = planted[0].copy()
    smo.fit(adata, config=QUICK)
    assert responses(smo.spatial_effects(adata, by="type")) == responses(planted[1])
    unlabelled = smo.spatial_effects(adata)
    assert pd.crosstab(unlabelled.cell_types, adata.obs["type"]).max(axis=1).sum() > 0.98 * N
    assert {feature for feature, _ in responses(unlabelled)} == {"0", "1", "2"}


def test_rare_and_missing_labels_get_rows_of_their_own(planted):
    adata = planted[0].copy()
    adata.obs["finer"] = adata.obs["type"].astype(object).where(adata.obs["type"] != "B")
    adata.obs.loc[adata.obs_names[adata.obs["type"] == "C"][:30], "finer"] = np.repeat(["x", "y", "z"], 10)
    effects = smo.spatial_effects(adata, by="finer", features=["0", "1"])
    assert set(effects.by_type["cell_type"]) == {"A", "C", "(rare types)", "(unlabelled 1)"}
    assert responses(effects) == {("0", "A"), ("1", "(unlabelled 1)")}


@pytest.mark.parametrize(
    ("by", "message"), [("tpye", "Did you mean 'type'"), ("x", "3,000 values"), (["type"], "one obs")]
)
def test_mistakes_in_by(planted, by, message):
    adata = planted[0].copy()
    adata.obs["x"] = adata.obsm["spatial"][:, 0]
    with pytest.raises(smo.InputError, match=message):
        smo.spatial_effects(adata, by=by)


def test_gaps_cost_no_power_beyond_their_cells_and_give_no_false_calls(planted):
    adata, _, truth = planted
    rng, x = np.random.default_rng(0), adata.obsm["spatial"][:, 0]
    values = rng.normal(size=(N, 200)) + np.log(adata.X.sum(1).A)
    values[:, :2] += 2 * truth[:, :1]
    values[:, 0::2][rng.random((N, 100)) < 0.4] = np.nan
    values[x > np.median(x), 1::2] = np.nan
    effects = smo.spatial_effects(adata, values)
    assert {(0, "A"), (1, "A")} <= responses(effects)
    assert 0.02 < (effects.by_type["pval"][6:] < 0.05).mean() < 0.08
    seen = np.isfinite(values[:, 0])
    assert np.polyfit(2 * truth[seen, 0], effects.values(0)[0][seen], 1)[0] > 0.7


def test_a_subtype_with_its_own_place_is_confounded_and_keeps_its_sign():
    kind, mean, xy = mixed_cells()
    subtype = (kind == 0) & (xy[:, 0] < 15)
    mean[subtype, :15] *= 8
    mean *= 200 / mean.sum(1, keepdims=True)
    adata = measured(kind, mean, xy)
    smo.fit(adata, labels_key="type", config=QUICK)
    effects = smo.spatial_effects(adata)
    markers = effects.by_type.query("cell_type == 'A'")[:15]
    assert (markers["call"] == "confounded").mean() > 0.85
    assert (markers["identity_share"] > 0.8).all()
    assert effects.table["confounded"][:15].mean() > 0.85
    assert (effects.values(slice(15))[subtype].mean() > 0).all()


@pytest.mark.parametrize("on_a_grid", [False, True])
def test_a_steep_gradient_in_a_tissue_of_one_type_is_a_response(on_a_grid):
    kind, mean, xy = mixed_cells(2500, 1)
    xy = np.indices((50, 50)).reshape(2, -1).T.astype(float) if on_a_grid else xy
    mean[:, :20] *= np.exp(np.sin(xy[:, :1] / 6) * np.resize([1.2, -1.2], 20))
    adata = measured(kind, mean, xy)
    smo.fit(adata, config=QUICK)
    assert set(smo.spatial_effects(adata).table["call"][:20]) == {"response"}


@pytest.mark.parametrize("key", ["library_key", "batch_key", "covariates", "undeclared"])
def test_small_sections_give_no_discoveries(key):
    kind, mean, xy = mixed_cells()
    core = (xy // (N**0.5 / 10)).astype(int) @ [10, 1]
    mean *= np.exp(np.random.default_rng(0).normal(0, 0.2, (100, 80)))[core]
    adata = measured(kind, mean, xy + 100 * np.column_stack([core // 10, core % 10]) * (key == "undeclared"))
    adata.obs["core"] = pd.Categorical(core)
    model = smo.fit(adata, config=QUICK, **{key: "core"} if key.endswith("key") else {})
    effects = smo.spatial_effects(adata, covariates="core" if key == "covariates" else None)
    assert len(responses(effects)) <= 1
    assert (effects.by_type["pval"] < 0.05).mean() < 0.09
    assert not key.endswith("key") or model.diagnostics().n_directions == 0
