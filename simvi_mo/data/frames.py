"""Notice sections or fields of view that were stacked in one coordinate frame.

A label that marks slides overlaps itself in space, as cell types do. Any of three things sets it apart: its name;
that only cells with different values come closer than two cells of one tissue can; or that the file lists its cells
in one run per value although the values hardly differ in what was measured. Its name counts for nothing where the
spacing of cells shows one tissue, as with pooled donors.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import cached_property
from shlex import quote

import numpy as np
import pandas as pd
from scipy import linalg, sparse
from scipy.spatial import KDTree

from simvi_mo._utils.arrays import cross, demean, gram, subsample
from simvi_mo._utils.decomposition import leading_components, project
from simvi_mo._utils.matrices import log_normalise, row_totals
from simvi_mo._utils.streaming import read_rows, stored_per_row
from simvi_mo.data.access import Data, has_obsm, modalities_of, obsm_values, rows_in
from simvi_mo.data.barcode_tags import PREFIX, SUFFIX, barcode_tags, has_tags, repeats, share_stems
from simvi_mo.data.column_names import IDENTITY_WORDS, SLIDE_WORDS, in_words
from simvi_mo.data.measurements import row_sliceable
from simvi_mo.data.spatialdata import ATTRIBUTES, SLIDE_FRAME
from simvi_mo.errors import InputError

_N_PROBES, _N_PROFILED, _N_NEIGHBOURS = 20_000, 1500, 6
#: A label that explains more than this share of the leading components may be a cell type.
_IDENTITY_SHARE = 0.12
#: Types of unequal size do not bring close pairs this far below chance.
_CLEAR_SHORTFALL = 0.65
#: Few runs of rows have enough close pairs in a small tissue, and many lie within one of many sections.
_N_STRETCHES = (4, 8, 20)


def require_one_frame(data: Data, xy: np.ndarray, library: np.ndarray, own_graph: sparse.csr_matrix | None) -> None:
    """Raise `InputError` if an obs column, or the barcodes' tags, look like slides that overlap within a library.

    They may overlap if the user's own graph keeps them apart.
    """
    located = np.flatnonzero(np.isfinite(xy).all(1) & (library >= 0))
    if len(located) < 20:
        return
    stack = _Stack(data, located, xy[located], library[located])
    suspects = []
    for key, codes in _labels(data, located):
        if not stack.overlaps(codes[located]) or _kept_apart(own_graph, codes):
            continue
        like_slides, like_identity = _suggested_by(key, data, stack, codes)
        named = like_slides and not like_identity
        if named and stack.keeps_its_distance(codes[located]):
            continue
        if named or ((like_slides or not like_identity) and stack.behaves_like_slides(codes)):
            rank = (key not in (None, PREFIX, SUFFIX) and named, key is not None, key not in (PREFIX, SUFFIX))
            suspects.append(((*rank, len(np.unique(codes[located][codes[located] >= 0]))), key))
    if suspects:
        (*_, n_values), key = max(suspects, key=lambda suspect: suspect[0])
        raise _stacked_error(key, n_values, _wider_frame(data, xy), has_libraries=library.max() > 0)
    # Sections that nothing records still follow each other in the file.
    stretches = (np.arange(len(located)) * count // len(located) for count in _N_STRETCHES)
    if own_graph is None and max(map(stack.collision_shortfall, stretches)) > _CLEAR_SHORTFALL:
        raise _stacked_error(None, 0, _wider_frame(data, xy), has_libraries=library.max() > 0)


def _kept_apart(graph: sparse.csr_matrix | None, codes: np.ndarray) -> bool:
    return graph is not None and np.array_equal(*(codes[end] for end in graph.nonzero()))


def _suggested_by(key: str | None, data: Data, stack: _Stack, codes: np.ndarray) -> tuple[bool, bool]:
    """Tell whether a label's name suggests slides, and whether it suggests what cells are."""
    if key == SUFFIX:
        # As anndata.concat adds them: numbers in the order of the file, or names after the same stems.
        tags = barcode_tags(data.obs_names, SUFFIX)
        numbered = _in_runs(codes) and all(tag[-1:].isdecimal() for tag in tags.cat.categories)
        return stack.share_ground(codes[stack.cells]) and (numbered or share_stems(data.obs_names, tags)), False
    if key is not None and key == data.uns.get(ATTRIBUTES, {}).get("region_key"):
        return stack.share_ground(codes[stack.cells]), False
    name = in_words(key or "")
    return bool(SLIDE_WORDS.search(name)), bool(IDENTITY_WORDS.search(name))


def _in_runs(codes: np.ndarray) -> bool:
    return bool(np.count_nonzero(np.diff(codes)) < 2 * (codes.max() + 1))


def _wider_frame(data: Data, xy: np.ndarray) -> str | None:
    """Name the slot in which spatialdata-io or squidpy keeps CosMx's positions on the slide, if it was not used."""
    slots = (slot for slot in (SLIDE_FRAME, "spatial_fov") if has_obsm(data, slot))
    return next(
        (slot for slot in slots if np.nanstd(obsm_values(data, slot), 0).sum() > np.nanstd(xy, 0).sum() * 1.1), None
    )


class _Stack:
    """The cells that have a place, and the nearest neighbours of a sample of them."""

    def __init__(self, data: Data, cells: np.ndarray, xy: np.ndarray, library: np.ndarray) -> None:
        self.data, self.cells, self.xy, self.library = data, cells, xy - xy.min(0), library
        self.probes = subsample(np.arange(len(cells)), _N_PROBES, 0)
        # An extra axis keeps libraries apart.
        points = np.column_stack([self.xy, library * (2.0 * self.xy.max() + 1)])
        distances, found = KDTree(points, balanced_tree=False).query(points[self.probes], _N_NEIGHBOURS + 1)
        # Among cells at one position, the probe need not come first.
        others = np.argsort(found == self.probes[:, None], axis=1, kind="stable")[:, :-1]
        self.distances, self.neighbours = (np.take_along_axis(table, others, 1) for table in (distances, found))

    def overlaps(self, codes: np.ndarray) -> bool:
        """Tell whether values mix more than those that only touch along a border."""
        own, foreign = codes[self.probes], self._foreign(codes).mean(1)
        sizes = np.maximum(np.bincount(own + 1)[1:], 1)
        by_value = np.bincount(own + 1, foreign)[1:] / sizes
        by_chance = 1 - np.sum((sizes / sizes.sum()) ** 2)
        return bool(foreign.mean() > 0.3 * by_chance or (by_value > 0.15 + 2 / np.sqrt(sizes)).any())

    def behaves_like_slides(self, all_codes: np.ndarray) -> bool:
        codes = all_codes[self.cells]
        shortfall = self.collision_shortfall(codes)
        # Types of unequal size can also give a mild shortfall, and files are also sorted by type.
        doubtful = shortfall > 0.2 or (_in_runs(codes) and self.share_ground(codes))
        return shortfall > _CLEAR_SHORTFALL or (doubtful and self._explained_share(all_codes) < _IDENTITY_SHARE)

    def keeps_its_distance(self, codes: np.ndarray) -> bool:
        """Tell whether even cells with different values avoid each other, as only those of one tissue can."""
        foreign, reach = self._foreign(codes), np.median(self.distances[:, -1])
        by_chance = (foreign & (self.distances <= reach)).sum() / 16
        colliding = (foreign & (self.distances <= reach / 4)).sum()
        # Shifted grids of spots never collide either, but there the nearest spot is always foreign.
        return bool(by_chance > 100 and colliding < by_chance / 4 and abs(foreign[:, 0].mean() - foreign.mean()) < 0.05)

    def _foreign(self, codes: np.ndarray) -> np.ndarray:
        own, others = codes[self.probes, None], codes[self.neighbours]
        return (own != others) & (own >= 0) & (others >= 0)

    def collision_shortfall(self, codes: np.ndarray) -> float:
        """Give the share by which very close pairs of one value are rarer than chance, or 0 if that is unclear.

        Cells of one slide keep their distance whatever their type, and cells of different slides do not.
        """
        colliding = self.distances <= 0.25 * np.median(self.distances[:, -1])
        coincident = self.distances == 0
        if coincident.any(1).mean() < 0.5:  # cells listed twice, and not a grid of spots that slides have in common
            colliding &= ~coincident
        alike = ~self._foreign(codes)
        # Each pair is seen from both of its cells.
        found, expected = alike[colliding].sum() / 2, alike.mean(1) @ colliding.sum(1) / 2
        return float(1 - found / expected) if expected - found > 3.5 * np.sqrt(expected) else 0.0

    def share_ground(self, codes: np.ndarray) -> bool:
        """Tell whether values cover the same area, unlike regions or the rows of a grid."""
        within, total = (demean(self.xy[:, :2], strata) for strata in (cross(codes, self.library), self.library))
        spread = gram(total, total)
        return bool(linalg.eigvalsh(gram(within, within), spread + np.eye(2) * (1e-9 * spread.trace() or 1))[0] > 0.5)

    def _explained_share(self, all_codes: np.ndarray) -> float:
        shares = []
        for cells, scores in self._profiles:
            codes = cross(all_codes[cells])
            unexplained = np.square(demean(scores, codes)).sum() / max(len(cells) - codes.max() - 1, 1)
            shares.append(1 - unexplained / (scores.var(0, ddof=1).sum() + 1e-12))
        return max(shares, default=0)

    @cached_property
    def _profiles(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """Give some cells of each modality, with their leading components. No plugin has been fitted yet."""
        profiles = []
        for name, adata in modalities_of(self.data).items():
            rows = rows_in(self.data, name)
            matrix = row_sliceable(adata, None if adata.X is not None else next(iter(adata.layers), None))
            size = min(_N_PROFILED, int(2e7 / stored_per_row(matrix)) + 100)
            cells = subsample(np.flatnonzero(rows >= 0), size, 0)
            values = read_rows(matrix, rows[cells])
            values.data = np.nan_to_num(values.data, posinf=0, neginf=0)
            if len(cells) >= 20 and values.nnz:
                if values.data.min() >= 0:
                    values = log_normalise(values, row_totals(values), float(row_totals(values).mean()))
                profiles.append((cells, project(values, leading_components(values, 5, 0)[0])))
        return profiles


def _labels(data: Data, located: np.ndarray) -> Iterator[tuple[str | None, np.ndarray]]:
    """Yield each column or tag that could be a label, by key; then, as None, what tells equal barcodes apart."""
    columns: dict[str | None, np.ndarray] = {str(key): _codes(column) for key, column in data.obs.items()}
    for name, adata in modalities_of(data).items():
        for key in adata.obs.columns.difference(list(columns), sort=False):
            columns[str(key)] = np.append(_codes(adata.obs[key]), -1)[rows_in(data, name)]
    names = data.obs_names
    columns |= {end: _codes(barcode_tags(names, end)) for end in (SUFFIX, PREFIX) if has_tags(names, end)}
    columns[None] = repeats(names)
    for key, codes in columns.items():
        sizes = np.bincount(codes[located] + 1)[1:]
        if codes.max() < len(codes) / 10 and (sizes >= 10).sum() >= max(2, np.count_nonzero(sizes) / 2):
            yield key, codes


def _codes(column: pd.Series) -> np.ndarray:
    # As text, since a column may hold lists.
    return pd.factorize(column.map(str, na_action="ignore") if column.dtype == object else column)[0]


def _stacked_error(key: str | None, n_values: int, wider_frame: str | None, has_libraries: bool) -> InputError:
    if key is None:
        what = "Cells with repeated barcodes" if n_values else "Cells from different parts of the file"
        remedy = "Save each cell's section in an obs column, and pass that as library_key (--library-key)."
    else:
        what = f"The {n_values} " + (
            f"{key.replace(':', ' ')}es" if key in (PREFIX, SUFFIX) else f"values of obs[{key!r}]"
        )
        joined = ", or a column that joins it with the present one" if has_libraries else ""
        remedy = f"Pass library_key={key!r} (--library-key {quote(key)}){joined}."
    if wider_frame:
        remedy = f"Pass spatial_key={wider_frame!r} (--spatial-key {wider_frame}) for positions on the whole slide."
    return InputError(
        f"{what} overlap in space, so they look like separate sections in one coordinate frame, and a graph would "
        f"link them. {remedy} If this really is one tissue, pass config=smo.Config(one_tissue=True) to fit, or "
        "one_tissue=True to transform (--one-tissue)."
    )
