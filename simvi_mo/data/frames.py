"""Notice sections or fields of view that were stacked in one coordinate frame.

A label that marks slides overlaps itself in space, as cell types do. Any of three things sets it apart: its name;
that only cells with different values come closer than two cells of one tissue can; or that the file lists its cells
in one run per value although the values hardly differ in what was measured. Its name counts for nothing where the
spacing of cells shows one tissue, as with pooled donors.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from functools import cached_property

import numpy as np
import pandas as pd
from scipy import linalg, sparse
from scipy.spatial import KDTree

from simvi_mo._utils.arrays import cross, demean, gram, subsample
from simvi_mo._utils.decomposition import leading_components, project
from simvi_mo._utils.matrices import log_normalise, row_totals
from simvi_mo._utils.streaming import read_rows, stored_per_row
from simvi_mo.data.access import Data, modalities_of, rows_in
from simvi_mo.data.measurements import row_sliceable
from simvi_mo.errors import InputError

_SLIDE_WORDS = re.compile(
    r"section|slide|slice|sample|fov|field.?of.?view|library(?!.?size)|batch|donor|patient|subject|animal|mouse"
    r"|replicate|specimen|puck|bregma|image|(?<![a-z])(roi|core|well|run|rep)(?![a-z])|orig.?ident"
)
_IDENTITY_WORDS = re.compile(r"type|clust|class|leiden|louvain|annot|lineage|state|phase|clone|niche")
_BARCODE = r"[ACGT]{8,}"
_N_PROBES, _N_PROFILED, _N_NEIGHBOURS = 20_000, 1500, 6
#: A label that explains more than this share of the leading components may be a cell type.
_IDENTITY_SHARE = 0.12


def require_one_frame(data: Data, xy: np.ndarray, library: np.ndarray, own_graph: sparse.csr_matrix | None) -> None:
    """Raise `InputError` if an obs column, or the barcodes' tags, look like slides that overlap within a library.

    They may overlap if the user's own graph keeps them apart.
    """
    located = np.flatnonzero(np.isfinite(xy).all(1) & (library >= 0))
    if len(located) < 20:
        return
    stack = _Stack(data, located, xy[located], library[located])
    suspects = []
    for key, codes in _labels(data):
        sizes = np.bincount(codes[located] + 1)[1:]
        sizes = sizes[sizes > 0]
        if (sizes >= 10).sum() < max(2, len(sizes) / 2) or not stack.overlaps(codes[located]):
            continue
        if own_graph is not None and np.array_equal(*(codes[end] for end in own_graph.nonzero())):
            continue
        name = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", key or "").lower()
        like_slides, like_identity = bool(_SLIDE_WORDS.search(name)), bool(_IDENTITY_WORDS.search(name))
        named = like_slides and not like_identity
        if named and stack.keeps_its_distance(codes[located]):
            continue
        if named or ((like_slides or not like_identity) and stack.behaves_like_slides(codes)):
            suspects.append(((named, key is not None, len(sizes)), key))
    if suspects:
        (_, _, n_values), key = max(suspects, key=lambda suspect: suspect[0])
        raise _stacked_error(key, n_values, has_libraries=library.max() > 0)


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
        shortfall = self._collision_shortfall(codes)
        in_runs = np.count_nonzero(np.diff(codes)) < 2 * (codes.max() + 1)
        # Types of unequal size can also give a mild shortfall, and files are also sorted by type.
        doubtful = shortfall > 0.2 or (in_runs and self._share_ground(codes))
        return shortfall > 0.65 or (doubtful and self._explained_share(all_codes) < _IDENTITY_SHARE)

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

    def _collision_shortfall(self, codes: np.ndarray) -> float:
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

    def _share_ground(self, codes: np.ndarray) -> bool:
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


def _labels(data: Data) -> Iterator[tuple[str | None, np.ndarray]]:
    """Yield each column that could be a label, by key; then, as None, what tells equal barcodes apart."""
    columns: dict[str | None, np.ndarray] = {str(key): _codes(column) for key, column in data.obs.items()}
    for name, adata in modalities_of(data).items():
        for key in adata.obs.columns.difference(list(columns), sort=False):
            columns[str(key)] = np.append(_codes(adata.obs[key]), -1)[rows_in(data, name)]
    names = data.obs_names.to_series()
    if re.search(_BARCODE, str(names.iloc[0])):
        columns[None] = cross(_codes(names.str.replace(_BARCODE, "", regex=True)), names.groupby(level=0).cumcount())
    return ((key, codes) for key, codes in columns.items() if codes.max() < len(codes) / 10)


def _codes(column: pd.Series) -> np.ndarray:
    # As text, since a column may hold lists.
    return pd.factorize(column.map(str, na_action="ignore") if column.dtype == object else column)[0]


def _stacked_error(key: str | None, n_values: int, has_libraries: bool) -> InputError:
    what = f"values of obs[{key!r}]" if key else "groups of barcodes, by prefix, suffix or repeat,"
    if key is None:
        remedy = "Add an obs column that names each cell's section, and pass it as library_key (--library-key)."
    elif has_libraries:
        remedy = f"Pass library_key={key!r} (--library-key {key}), or a column that joins it with the present one."
    else:
        remedy = f"Pass library_key={key!r} (--library-key {key})."
    return InputError(
        f"The {n_values} {what} overlap in space, so they look like separate sections in one coordinate frame, and a "
        f"graph would link them. {remedy} If this really is one tissue, pass config=smo.Config(one_tissue=True) to "
        "fit, or one_tissue=True to transform (--one-tissue)."
    )
