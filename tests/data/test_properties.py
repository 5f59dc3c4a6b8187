"""Seeded property tests of alignment and the graph."""

import numpy as np
import pandas as pd
from anndata import AnnData
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from mudata import MuData
from scipy import sparse
from scipy.spatial.distance import cdist

import simvi_mo as smo
from simvi_mo.data import access, graph
from simvi_mo.data.measurements import Measurements
from simvi_mo.data.tiles import TILE_SIZE, cut_tiles
from simvi_mo.io.compat import without_pulling

seeded = settings(max_examples=50, derandomize=True, database=None, deadline=None)
subsets = st.lists(st.integers(0, 11), min_size=1, unique=True)


def numbered(cells, prefix):
    """Every value of a cell is its number."""
    numbers = np.array(cells, float)
    obs = pd.DataFrame({"number": numbers}, [f"cell{cell}" for cell in cells])
    return AnnData(numbers[:, None], obs, pd.DataFrame(index=[prefix]), obsm={"spatial": np.outer(numbers, [1, 2])})


@seeded
@given(st.lists(subsets, min_size=1, max_size=3))
def test_every_value_reaches_its_own_cell(memberships):
    with without_pulling():
        mdata = MuData({f"m{index}": numbered(cells, f"m{index}") for index, cells in enumerate(memberships)})
    numbers = mdata.obs_names.str.removeprefix("cell").astype(int).to_numpy()
    for key, cells in zip(mdata.mod, memberships, strict=True):
        found = access.take_rows(mdata[key].X[:, 0], access.rows_in(mdata, key))
        np.testing.assert_array_equal(found, np.where(np.isin(numbers, cells), numbers, np.nan))
    np.testing.assert_array_equal(access.obs_column(mdata, "number"), numbers)
    np.testing.assert_array_equal(access.coordinates(mdata), np.outer(numbers, [1, 2]))


@seeded
@given(subsets, subsets, st.lists(st.integers(0, 4)), st.sampled_from([np.array, sparse.csr_array, sparse.csc_matrix]))
def test_features_are_read_by_name_and_rows_in_order(fitted, present, rows, form):
    values = np.add.outer(100 * np.arange(5), np.arange(12))
    modality = smo.modality("rna")
    modality.features = [f"gene{gene}" for gene in fitted]
    adata = AnnData(form(values[:, present]), var=pd.DataFrame(index=[f"gene{gene}" for gene in present]))
    found = Measurements("", adata, modality).read(np.array(rows, int))
    np.testing.assert_array_equal(found.X.toarray(), values[rows][:, fitted] * np.isin(fitted, present))


@st.composite
def tissues(draw, ties=True):
    """Positions and libraries. A coarse grid gives ties, repeats and lines; some cells lack a place or a library."""
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    n_cells, n_axes = draw(st.integers(1, 150)), draw(st.sampled_from([2, 3]))
    xy = rng.random((n_cells, n_axes))
    if ties:
        xy = np.floor(xy * draw(arrays.arrays(int, n_axes, elements=st.sampled_from([1, 3, 10, 1000]))))
    xy[rng.random(n_cells) < draw(st.sampled_from([0, 0.2]))] = np.nan
    return xy, rng.integers(draw(st.sampled_from([-1, 0])), draw(st.integers(1, 3)), n_cells)


@seeded
@given(tissues(), st.sampled_from(["knn", "radius", "delaunay"]))
def test_edges_join_distinct_places_of_one_library(tissue, method):
    xy, library = tissue
    neighbours = graph.from_coordinates(xy, library, method, radius=2.0)
    wide = neighbours.nearest >= 0
    for cell, other in (neighbours.graph.nonzero(), (wide.nonzero()[0], neighbours.nearest[wide])):
        assert (library[cell] == library[other]).all()
        assert (library[cell] >= 0).all()
        assert (np.linalg.norm(xy[cell] - xy[other], axis=1) > 0).all()
    if method != "knn":
        assert (neighbours.graph != neighbours.graph.T).nnz == 0


@seeded
@given(tissues(ties=False), st.integers(1, 12), st.floats(0.05, 0.5))
def test_neighbours_match_a_brute_force_search(tissue, n_neighbors, radius):
    xy, library = tissue
    distance = np.nan_to_num(cdist(xy, xy), nan=np.inf, posinf=np.inf)
    distance[(library[:, None] != library) | (library < 0) | (distance == 0)] = np.inf
    assume(np.abs(distance - radius).min() > 1e-6)
    np.testing.assert_array_equal(
        graph.from_coordinates(xy, library, "radius", radius=radius).graph.toarray(), distance < radius
    )
    linked = graph.from_coordinates(xy, library, n_neighbors=n_neighbors).graph.toarray() > 0
    rank = distance.argsort(1).argsort(1)
    np.testing.assert_array_equal(linked, rank < linked.sum(1, keepdims=True))
    possible = np.minimum(np.isfinite(distance).sum(1), n_neighbors)
    assert (linked.sum(1) <= possible).all()
    assert linked.sum() >= 0.5 * possible.sum()  # the rest cross gaps


@seeded
@given(tissues(), st.sampled_from([1e-6, 0.37, 1e4]), st.sampled_from([0, -1e3, 1e6]))
def test_unit_and_offset_change_neither_graph_nor_tiles(tissue, unit, offset):
    xy, library = tissue
    first, second = (graph.from_coordinates(points, library) for points in (xy, (xy + offset) * unit))
    assert (first.graph != second.graph).nnz == 0
    np.testing.assert_array_equal(first.nearest, second.nearest)
    tile = cut_tiles(xy, first.graph, library)
    np.testing.assert_array_equal(tile, cut_tiles((xy + offset) * unit, first.graph, library))
    assert 1 <= np.bincount(tile).min() <= np.bincount(tile).max() <= 1.5 * TILE_SIZE


def test_a_remembered_search_follows_changed_input_and_shares_no_graph():
    xy, library = np.random.default_rng(0).random((200, 2)), np.zeros(200, int)
    first = graph.from_coordinates(xy, library)
    expected = first.graph.toarray()
    first.graph.data[:] = 0
    again = graph.from_coordinates(xy, library)
    assert again.nearest is first.nearest
    np.testing.assert_array_equal(again.graph.toarray(), expected)

    xy[:] = xy[::-1].copy()
    np.testing.assert_array_equal(graph.from_coordinates(xy, library).graph.toarray(), expected[::-1, ::-1])
    library[100:] = 1
    assert not graph.from_coordinates(xy, library).graph[:100, 100:].nnz
