import tracemalloc

import numpy as np
import pandas as pd
import pytest
from anndata import AnnData
from scipy.spatial.distance import cdist

import simvi_mo as smo
from simvi_mo import InputError


def cells_at(xy, **obs):
    names = pd.RangeIndex(len(xy)).astype(str)
    return AnnData(np.ones((len(xy), 2), np.float32), pd.DataFrame(obs, names), obsm={"spatial": xy})


@pytest.fixture(scope="module")
def stacked():
    """Three unfitted sections in one frame. The last has no tumour, and the first cell no position."""
    rng = np.random.default_rng(0)
    section, xy = np.repeat(["a", "b", "c"], [700, 200, 100]), rng.uniform(0, 100, (1000, 2))
    xy[0] = np.nan
    kind = np.where((rng.random(1000) < 0.1) & (section != "c"), "tumour", "stroma")
    return cells_at(
        xy, section=section, kind=kind, size=np.where(rng.random(1000) < 0.2, np.nan, rng.normal(size=1000))
    )


@pytest.fixture(scope="module")
def distances(stacked):
    """Between all cells; infinite between sections."""
    xy, section = stacked.obsm["spatial"], stacked.obs["section"].to_numpy()
    return np.where(section[:, None] == section, np.nan_to_num(cdist(xy, xy), nan=np.inf), np.inf)


def mean_of(marked, values):
    return np.ma.masked_invalid(np.where(marked, np.asarray(values, float), np.nan)).mean(1).filled(np.nan)


def test_distance_is_to_the_nearest_selected_cell_of_the_same_section(stacked, distances):
    found = smo.tl.distance_to(stacked, {"kind": ["tumour"]}, library_key="section")
    expected = distances[:, stacked.obs["kind"] == "tumour"].min(1)
    np.testing.assert_allclose(found, np.where(np.isfinite(expected), expected, np.nan))
    assert (found.isna().sum(), found.name) == (101, "distance to tumour")
    assert found.index.equals(stacked.obs_names)
    np.testing.assert_array_equal(
        smo.tl.distance_to(stacked, stacked.obs["kind"] == "tumour", library_key="section"), found
    )


@pytest.mark.parametrize("radius", [2, 20, 70, 1e6])
def test_mean_within_a_radius_skips_the_cell_itself_and_gaps(stacked, distances, radius):
    found = smo.tl.neighbour_mean(stacked, "size", radius=radius, library_key="section")
    np.testing.assert_allclose(found, mean_of((distances > 0) & (distances <= radius), stacked.obs["size"]), atol=1e-12)


@pytest.mark.parametrize("count", [None, 1, 150])
def test_share_among_the_nearest(stacked, distances, count):
    found = smo.tl.neighbour_mean(stacked, {"kind": "tumour"}, n_neighbors=count, library_key="section")
    near = (distances > 0) & np.isfinite(distances) & (distances <= np.sort(distances)[:, [count or 10]])
    np.testing.assert_allclose(found, mean_of(near, stacked.obs["kind"] == "tumour"))
    assert found.name == f"share of tumour in the {count or 10} nearest"


def test_spots_at_exactly_the_radius_count_and_one_listed_twice_does_not():
    adata = cells_at(np.array([[0.1, 0], [0.4, 0], [0.7, 0], [0.7, 0]]), marked=pd.array([True, None, False, True]))
    np.testing.assert_allclose(smo.tl.neighbour_mean(adata, "marked", radius=0.3), [np.nan, 2 / 3, np.nan, np.nan])


def test_a_radius_that_spans_the_tissue_takes_little_memory():
    rng = np.random.default_rng(0)
    values = rng.random(8000)
    adata = cells_at(rng.random((8000, 3)), value=values)
    tracemalloc.start()
    found = smo.tl.neighbour_mean(adata, "value", radius=2, one_tissue=True)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    np.testing.assert_allclose(found, (values.sum() - values) / 7999)
    assert peak < 8000**2 / 4


def test_a_feature_is_averaged_over_the_fits_graph_on_the_scale_of_effects(small_fitted):
    counts, graph = small_fitted["rna"].X.toarray(), small_fitted.obsp["simvi_mo_connectivities"].toarray()
    own = np.log1p(counts[:, 3] / counts.sum(1) * np.median(counts.sum(1)))
    found = smo.tl.neighbour_mean(small_fitted, small_fitted["rna"].var_names[3])
    np.testing.assert_allclose(found, mean_of(graph > 0, own), atol=1e-5)


def test_overlaid_sections_are_never_mixed_silently():
    adata = smo.datasets.simulate(400, 30, 0, n_proteins=0, n_sections=2)["rna"]
    first = np.flatnonzero(adata.obs["section"] == "section1")[:1]
    for tool in (smo.tl.distance_to, smo.tl.neighbour_mean):
        with pytest.raises(InputError, match="library_key='section'"):
            tool(adata, first)
    assert smo.tl.distance_to(adata, first, one_tissue=True).notna().all()
    smo.fit(adata, library_key="section", key_added="b", config={"epochs": 1, "progress": False})
    with pytest.raises(InputError, match="fit_key="):
        smo.tl.distance_to(adata, first)
    section = adata.obs.pop("section")
    assert smo.tl.distance_to(adata, first, fit_key="b").notna().tolist() == (section == "section1").tolist()


def test_an_ambiguous_name_has_a_remedy_that_works(small_fitted):
    mdata, gene = small_fitted.copy(), small_fitted["rna"].var_names[0]
    mdata["protein"].var_names = [gene, *mdata["protein"].var_names[1:]]
    with pytest.raises(InputError, match="Name one with modality="):
        smo.tl.neighbour_mean(mdata, gene)
    mdata.obs[gene] = 1.0
    with pytest.raises(InputError, match=r"both a feature and an obs column.*modality='rna'"):
        smo.tl.neighbour_mean(mdata, gene)
    assert smo.tl.neighbour_mean(mdata, gene, modality="rna").equals(smo.tl.neighbour_mean(small_fitted, gene))


@pytest.mark.parametrize(
    ("of", "options", "says"),
    [
        ("kind", {}, "{'kind': value}"),
        ("Size", {}, "Did you mean 'size'"),
        (np.ones(1000, int), {}, "obs column"),
        ("size", {"radius": 0}, "above 0"),
        ("size", {"n_neighbors": 2.5}, "whole number"),
        ("size", {"radius": 5, "n_neighbors": 5}, "one of them"),
        ("size", {"fit_key": "absent"}, "smo.fit"),
    ],
)
def test_mistakes_name_the_remedy(stacked, of, options, says):
    with pytest.raises(InputError, match=says):
        smo.tl.neighbour_mean(stacked, of, library_key="section", **options)
