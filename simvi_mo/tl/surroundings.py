"""Measure each cell's surroundings: how far it is from chosen cells, and what its neighbours hold."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from numbers import Integral, Real
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.spatial import KDTree
from scipy.spatial.distance import cdist

from simvi_mo._utils.arrays import chunks, cross
from simvi_mo._utils.lookup import as_list, holds_numbers
from simvi_mo._utils.streaming import VALUES_PER_CHUNK
from simvi_mo.config import Config
from simvi_mo.data import access
from simvi_mo.data.graph import located_rows
from simvi_mo.data.record import Keys
from simvi_mo.data.slots import fit_keys, has_record, read_fit, read_graph
from simvi_mo.data.spatialdata import takes_spatialdata
from simvi_mo.errors import InputError, not_found
from simvi_mo.tl.inputs import Selection, feature_names, select_cells

if TYPE_CHECKING:
    from simvi_mo.data.modalities import ModalityChoice

#: Cells to a patch. Smaller patches cost more in overhead, and larger ones more distances that are out of reach.
_PATCH_CELLS = 64
#: Keeps a spot at exactly the radius, whose distance rounding may have lengthened.
_RADIUS_MARGIN = 1 + 1e-9


@takes_spatialdata
def distance_to(
    data: access.Data,
    cells: Selection,
    *,
    library_key: str | None = None,
    spatial_key: str | None = None,
    one_tissue: bool = False,
    fit_key: str | None = None,
) -> pd.Series:
    """Give each cell's distance to the nearest selected cell of its own library. Nothing is written to `data`.

    Parameters
    ----------
    data
        A MuData or AnnData, fitted or not.
    cells
        The cells to measure to: ``{"cell_type": ["DCIS_1", "DCIS_2"]}``, names or a mask.
    library_key
        The obs column of sections. The libraries of a fit are kept apart in any case.
    spatial_key
        The obsm slot of coordinates. By default the fit's, or else ``"spatial"``.
    one_tissue
        Skip the check for sections that overlap in one coordinate frame.
    fit_key
        The `key_added` of the fit.

    Returns
    -------
    A float Series by cell, in the unit of the coordinates: 0 for the selected cells, and NaN for a cell without
    coordinates or in a library with no selected cell.

    Examples
    --------
    >>> smo.tl.distance_to(mdata, {"cell_type": "macrophage"}).name
    'distance to macrophage'
    """
    selected, distances = select_cells(data, cells), np.full(data.n_obs, np.nan)
    xy, library = _positions(data, library_key, spatial_key, one_tissue, fit_key)
    for rows in located_rows(xy, library):
        if len(targets := rows[selected[rows]]):
            distances[rows] = KDTree(xy[targets]).query(xy[rows])[0]
    return pd.Series(distances, data.obs_names, name=f"distance to {_in_words(cells)}")


@takes_spatialdata
def neighbour_mean(
    data: access.Data,
    of: str | Selection,
    *,
    radius: float | None = None,
    n_neighbors: int | None = None,
    modality: str | None = None,
    modalities: ModalityChoice = None,
    library_key: str | None = None,
    spatial_key: str | None = None,
    one_tissue: bool = False,
    fit_key: str | None = None,
) -> pd.Series:
    """Average a quantity over each cell's neighbours in its own library. Nothing is written to `data`.

    The neighbours are those of the fit's graph. Without a fit, or given `library_key` or `spatial_key`, they are the
    ten nearest. They never include the cell itself, or another at the same position.

    Parameters
    ----------
    data, library_key, spatial_key, one_tissue, fit_key
        As in `distance_to`.
    of
        A feature, on the scale on which effects are estimated; a numeric or boolean obs column; or a selection such as
        ``{"cell_type": "tumour"}``, for the share of all neighbours that it selects.
    radius
        Use the cells within this distance, in the unit of the coordinates.
    n_neighbors
        Use this many nearest cells, however far they are.
    modality
        The modality of the feature, if its name is ambiguous.
    modalities
        As in `spatial_effects`.

    Returns
    -------
    A float Series by cell, of means over the neighbours that have a value; NaN for a cell with no such neighbour. It is
    in the units of the feature's effects or of the obs column, or for a selection a share from 0 to 1.

    Examples
    --------
    >>> mdata.obs["ligand"] = smo.tl.neighbour_mean(mdata, "gene1", radius=50)
    >>> smo.tl.neighbour_mean(mdata, {"cell_type": "macrophage"}, n_neighbors=6).name
    'share of macrophage in the 6 nearest'
    """
    access.modalities_of(data)
    _require_one_reach(radius, n_neighbors)
    own = _quantity(data, of, modality, modalities, fit_key)[:, None]
    name = f"mean {of}" if isinstance(of, str) else f"share of {_in_words(of)}"
    if has_record(data, fit_key) and not (radius or n_neighbors or library_key or spatial_key):
        means = graph_mean(read_graph(data, fit_key), own)
        return pd.Series(means[:, 0], data.obs_names, name=f"{name} in neighbours")
    xy, library = _positions(data, library_key, spatial_key, one_tissue, fit_key)
    count, means = n_neighbors or Config().n_neighbors, np.full(own.shape, np.nan)
    for rows in located_rows(xy, library):
        terms = _terms(own[rows])
        sums = _sums_within(xy[rows], terms, radius) if radius else _sums_of_nearest(xy[rows], terms, count)
        means[rows] = _means(sums)
    reach = f"within {radius:g}" if radius else f"in the {count} nearest"
    return pd.Series(means[:, 0], data.obs_names, name=f"{name} {reach}")


def graph_mean(graph: sparse.csr_matrix, values: np.ndarray) -> np.ndarray:
    """Average cells × columns over the cells that each row of `graph` marks, skipping NaN."""
    return _means((graph != 0) @ _terms(values))


def _terms(values: np.ndarray) -> np.ndarray:
    """Give the known values beside marks of them, so that one sum over neighbours gives totals and counts."""
    known = np.isfinite(values)
    return np.hstack([np.where(known, values, 0), known])


def _means(sums: np.ndarray) -> np.ndarray:
    totals, counts = np.hsplit(sums, 2)
    return totals / np.where(counts > 0, counts, np.nan)


def _sums_of_nearest(xy: np.ndarray, terms: np.ndarray, count: int) -> np.ndarray:
    tree, sums, width = KDTree(xy), np.empty_like(terms), min(count + 1, len(xy))
    for part in chunks(len(xy), max(VALUES_PER_CHUNK // (width * terms.shape[1]), 1)):
        rows = tree.indices[part]  # in tree order, which is kind to the cache
        distances, found = tree.query(xy[rows], np.arange(1, width + 1))
        sums[rows] = np.einsum("ik,ikc->ic", distances > 0, terms[found])
    return sums


def _sums_within(xy: np.ndarray, terms: np.ndarray, radius: float) -> np.ndarray:
    """Sum patch by patch, without listing pairs: a patch wholly in reach of another adds its total to all of it."""
    patches, radius = list(_patches(xy, np.arange(len(xy)))), radius * _RADIUS_MARGIN
    order, sizes = np.concatenate(patches), np.array([len(rows) for rows in patches])
    xy, terms, starts = xy[order], terms[order], sizes.cumsum() - sizes
    low, high, totals = np.minimum.reduceat(xy, starts), np.maximum.reduceat(xy, starts), np.add.reduceat(terms, starts)
    low, high = low.T.copy(), high.T.copy()  # by axis, which is faster to sum over
    sums = np.empty_like(terms)
    for at, rows in enumerate(patches):
        gaps = np.square(np.maximum(np.maximum(low - high[:, [at]], low[:, [at]] - high), 0)).sum(0)
        near = np.flatnonzero(gaps <= radius**2)
        spans = np.square(np.maximum(high[:, near] - low[:, [at]], high[:, [at]] - low[:, near])).sum(0)
        # A patch that touches this one may hold the cell itself.
        whole = (spans <= radius**2) & (gaps[near] > 0)
        partly, steps = near[~whole], np.arange(_PATCH_CELLS)
        others = (starts[partly, None] + steps)[steps < sizes[partly, None]]
        squares = cdist(xy[starts[at] : starts[at] + sizes[at]], xy.take(others, 0), "sqeuclidean")
        reached = (squares > 0) & (squares <= radius**2)
        sums[rows] = reached.astype(terms.dtype) @ terms.take(others, 0) + totals.take(near[whole], 0).sum(0)
    return sums


def _patches(xy: np.ndarray, rows: np.ndarray) -> Iterator[np.ndarray]:
    """Halve the cells across their longest side until each part is small."""
    if len(rows) <= _PATCH_CELLS:
        yield rows
        return
    longest, half = max((axis[rows] for axis in xy.T), key=np.ptp), len(rows) // 2
    for part in np.split(rows[np.argpartition(longest, half)], [half]):
        yield from _patches(xy, part)


def _positions(
    data: access.Data, library_key: str | None, spatial_key: str | None, one_tissue: bool, fit_key: str | None
) -> tuple[np.ndarray, np.ndarray]:
    """Give the coordinates and each cell's library, or -1, once it is clear that no sections overlap within one."""
    from simvi_mo.data.frames import require_one_frame

    keys, library, checked = Keys(), access.categories(data, library_key).codes, False
    if fit_key or has_record(data, None):
        fitted = read_fit(data, fit_key)
        keys, own = fitted.keys, fitted.library.codes
        library = np.where((library >= 0) & (own >= 0), cross(library, own), -1)
        # A fit lets sections overlap if the user's own graph keeps them apart.
        checked = fitted.record.settings.config.one_tissue or (
            not keys.graph_key and spatial_key in (None, keys.spatial_key)
        )
    elif (named := fit_keys(data)) and library_key is None:
        raise InputError(f"The data hold only the named fits {named}. Choose one with fit_key=, or give library_key=.")
    xy = access.coordinates(data, spatial_key or keys.spatial_key)
    if not (checked or one_tissue):
        try:
            require_one_frame(data, xy, library, None)
        except InputError as error:
            raise InputError(f"{error} distance_to and neighbour_mean take library_key and one_tissue too.") from error
    return xy, library


def _require_one_reach(radius: float | None, n_neighbors: int | None) -> None:
    if radius is not None and n_neighbors is not None:
        raise InputError("Both radius and n_neighbors say who the neighbours are. Give one of them.")
    if radius is not None and not (isinstance(radius, Real) and radius > 0):
        raise InputError(f"radius is {radius!r}. Give a distance above 0, in the unit of the coordinates.")
    if n_neighbors is not None and not (isinstance(n_neighbors, Integral) and n_neighbors > 0):
        raise InputError(f"n_neighbors is {n_neighbors!r}. Give a whole number from 1.")


def _quantity(
    data: access.Data, of: str | Selection, modality: str | None, modalities: ModalityChoice, fit_key: str | None
) -> np.ndarray:
    """Give each cell's own value, NaN where it is unmeasured."""
    if not isinstance(of, str):
        # Whole numbers by cell would otherwise be read as the positions of cells to select.
        if isinstance(of, pd.Series | np.ndarray) and of.dtype.kind in "iuf" and len(of) == data.n_obs:
            raise InputError("`of` holds a number per cell. Store them in an obs column, and give its name.")
        return select_cells(data, of).astype(np.float64)
    available = access.modalities_of(data)
    holders = [key for key in available if of in feature_names(data, key)]
    prefix, _, rest = of.partition(":")
    in_obs = of in access.obs_keys(data) or (prefix in available and rest in available[prefix].obs)
    if modality is None and in_obs and not holders:
        column = access.obs_column(data, of).infer_objects()
        if not holds_numbers(column):
            raise InputError(f"obs[{of!r}] is not numeric. For the share of one of its values, give {{{of!r}: value}}.")
        return column.to_numpy(np.float64, na_value=np.nan)
    if modality is not None:
        holders = [access.own_key(data, modality)]
    elif in_obs:
        raise InputError(
            f"{of!r} is both a feature and an obs column. For the feature, pass modality={holders[0] or 'X'!r}; for "
            "the column, rename it."
        )
    elif len(holders) > 1:
        raise InputError(f"{of!r} is a feature of each of {holders}. Name one with modality=.")
    elif not holders:
        features = (name for adata in available.values() for name in adata.var_names[:20_000])
        raise not_found(of, "the features or obs", [*access.obs_keys(data), *features])
    from simvi_mo.tl.outcomes import modality_values

    return modality_values(data, holders[0], [of], modalities=modalities, fit_key=fit_key).to_numpy()[:, 0]


def _in_words(cells: Selection) -> str:
    """Name a selection by its labels, if it has any."""
    if isinstance(cells, Mapping) and cells:
        # "True" or "3" says nothing without its column.
        labels = {key: " or ".join(map(str, as_list(wanted))) for key, wanted in cells.items()}
        return " and ".join(
            text if any(map(str.isalpha, text)) and text not in ("True", "False") else f"{key} {text}"
            for key, text in labels.items()
        )
    return "the selected cells"
