import numpy as np
import pandas as pd
import pytest
from anndata import AnnData, read_h5ad
from scipy import sparse

import simvi_mo as smo
from simvi_mo import InputError
from simvi_mo.tl import description


@pytest.fixture(scope="module")
def planted():
    """Unfitted cells in four niches. The first two are mostly tumour, and differ in gene 1; the last is average."""
    rng = np.random.default_rng(0)
    niche = np.repeat(np.arange(4), 300)
    shares = np.array([[0.9, 0.05, 0.05], [0.9, 0.05, 0.05], [0, 0.5, 0.5], [0.6, 0.2, 0.2]])
    kind = np.concatenate([np.repeat(["tumour", "T", "B"], (300 * row).round().astype(int)) for row in shares])
    rates = np.full((4, 30), 5.0)
    rates[:2, 0], rates[1, 1], rates[2, 2], rates[2, 3], rates[3, 4] = 20, 20, 30, 12, 20
    obs = pd.DataFrame({"niche": niche, "kind": kind}, pd.RangeIndex(1200).astype(str))
    var = pd.DataFrame(index=[f"g{at}" for at in range(30)])
    return AnnData(sparse.csr_matrix(rng.poisson(rates[niche]).astype(np.float32)), obs, var)


@pytest.fixture(scope="module")
def effects(small_fitted):
    return smo.spatial_effects(small_fitted, "rna", by="cell_type", features=small_fitted["rna"].var_names[:3])


def ranking(values, weights):
    """Order the columns by how far their weighted mean lies above that of the rest, in standard deviations."""
    inside, outside = (values.mul(each, axis=0).sum() / values.notna().T.dot(each) for each in (weights, 1 - weights))
    return list(((inside - outside) / values.std(ddof=0)).sort_values(ascending=False).index)


def normalised(adata):
    counts = adata.to_df()
    return np.log1p(counts.div(counts.sum(axis=1), axis=0) * counts.sum(axis=1).median())


def test_names_come_from_types_and_twins_are_told_apart(planted):
    table = smo.tl.describe(planted, "niche", by="kind")
    assert table["cell_types"].map(set).tolist() == [{"tumour"}, {"tumour"}, {"T", "B"}, set()]
    assert table["name"].tolist() == ["tumour", "tumour (g1)", "T, B", "g4"]
    assert table["n_cells"].to_dict() == dict.fromkeys(range(4), 300)
    assert table["composition"][3] == "tumour 60%, T 20%, B 20%"


def test_without_labels_names_come_from_markers(planted):
    table = smo.tl.describe(planted, "niche", n_markers=1)
    assert table["name"][2] == "g2, g3"
    assert table["markers"].tolist() == [["g0"], ["g1"], ["g2"], ["g4"]]


def test_places_that_do_not_differ_have_no_markers_and_still_differ_in_name(planted):
    adata = planted.copy()
    adata.obs["random"] = np.arange(1200) % 3
    table = smo.tl.describe(adata, "random", by="kind")
    assert table["name"].tolist() == ["mixed", "mixed (2)", "mixed (3)"]
    assert not table["markers"].sum() + table["cell_types"].sum()


def test_unmeasured_values_and_cells_without_a_niche(planted):
    adata = planted.copy()
    adata.obs["niche"] = adata.obs["niche"].where(np.arange(1200) % 7 > 0)
    adata.obsm["levels"] = values = normalised(adata).mask(np.random.default_rng(0).random(adata.shape) < 0.3)
    table = smo.tl.describe(adata, "niche", modality="levels")
    for niche, markers in table["markers"].items():
        assert markers
        assert markers == ranking(values, (adata.obs["niche"] == niche) * 1.0)[: len(markers)]
    assert table["n_cells"].sum() == adata.obs["niche"].count()


def test_a_sample_of_large_places_gives_the_same_from_memory_and_from_a_file(planted, monkeypatch, tmp_path):
    whole = smo.tl.describe(planted, by="kind", n_markers=1)
    monkeypatch.setattr(description, "_CELLS_PER_PLACE", 100)
    planted.copy().write_h5ad(tmp_path / "cells.h5ad")
    backed = read_h5ad(tmp_path / "cells.h5ad", backed="r")
    for data in (planted, backed):
        pd.testing.assert_frame_equal(smo.tl.describe(data, by="kind", n_markers=1), whole)
    backed.file.close()


def test_an_archetype_is_described_by_the_neighbours_of_its_cells(small_fitted, effects):
    before = list(small_fitted.obs), list(small_fitted.uns)
    table, weights = smo.tl.describe(small_fitted, effects), effects.archetype_weights
    assert before == (list(small_fitted.obs), list(small_fitted.uns))
    assert table["n_cells"].to_dict() == weights.idxmax(axis=1).value_counts().to_dict()
    assert table["name"].is_unique
    assert table["markers"].sum()
    graph = small_fitted.obsp["simvi_mo_connectivities"].toarray() > 0
    for name, row in table.iterrows():
        around = pd.Series(graph.T @ weights[name] ** 4 / graph.sum(0).clip(1), small_fitted.obs_names)
        assert row["markers"] == ranking(normalised(small_fitted["rna"]), around)[: len(row["markers"])]
        shares = around.groupby(small_fitted.obs["cell_type"], observed=True).sum() / around.sum()
        assert row["composition"].startswith(f"{shares.idxmax()} {shares.max():.0%}")


def test_any_modality_of_a_sampled_mudata_and_the_fits_groups(small_fitted, monkeypatch):
    monkeypatch.setattr(description, "_CELLS_PER_PLACE", 100)
    table = smo.tl.describe(small_fitted, "cell_type", modality="protein")
    assert set() < set(table["markers"].sum()) <= set(small_fitted["protein"].var_names)
    assert all(row["name"].startswith(row["markers"][0]) for _, row in table.iterrows() if row["markers"])
    assert table["composition"].str.startswith("group ").all()


def test_mistakes_name_the_remedy(planted, effects):
    adata = planted.copy()
    adata.obs["number"] = np.arange(1200)
    for places, options, says in [
        ("nich", {}, "Did you mean 'niche'"),
        ("number", {}, "column of niches"),
        ("niche", {"by": "number"}, "column of cell types"),
        ("niche", {"n_markers": -1}, "whole number"),
        (effects.table, {}, "spatial_effects"),
    ]:
        with pytest.raises(InputError, match=says):
            smo.tl.describe(adata, places, **options)
