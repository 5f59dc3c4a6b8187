"""Read one modality's matrices in chunks of cells, from memory or from disk."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from copy import copy
from shlex import quote
from typing import Any, TypeVar

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse

from simvi_mo._utils.arrays import indicator, subsample
from simvi_mo._utils.matrices import Matrix, as_csr
from simvi_mo._utils.streaming import by_rows, read_rows, row_slices, stored_per_row
from simvi_mo._utils.threads import in_threads
from simvi_mo.data.access import is_raw, layer_names, matrix_of, var_of
from simvi_mo.data.features import has_gaps, is_control, unique_names
from simvi_mo.data.modalities import spelt_choice, spelt_plugin
from simvi_mo.errors import InputError
from simvi_mo.plugin.contract import Modality
from simvi_mo.plugin.counts import NotCountsError, doubt_about_counts, evidence_against_counts
from simvi_mo.plugin.lifecycle import PluginDescription, fit_modality

#: Enough cells of a level to tell a fourfold difference, as far as that many values allow.
_MIN_AVERAGED, _MAX_AVERAGED, _AVERAGED_VALUES = 50, 300, 5_000_000
#: Of the usual size, as each thread holds a few chunks.
_CHUNK_SIZE = 0.25
#: A chunk also has a cost for each feature. From this many, only chunks of the usual size repay it.
_MANY_FEATURES = 150_000
#: Bounds the memory of the sample that preprocessing is learned from.
_SAMPLED_VALUES = 60_000_000
_GAPS = "unmeasured"
Result = TypeVar("Result")


class Measurements:
    """An AnnData as its modality sees it: small in-memory copies, with the fitted features in the fitted order."""

    def __init__(
        self,
        key: str,
        adata: AnnData,
        modality: Modality,
        chosen: Mapping[str, Modality] | None = None,
        *,
        wide: bool = False,
    ) -> None:
        """`chosen` has the plugins of all modalities, which a remedy must keep.

        Features that only some samples measured count as absent, unless these measurements are `wide`.
        """
        self.key, self.adata, self.modality, self._chosen = key, adata, modality, chosen or {}
        self.n_rows = adata.n_obs
        with self.named_errors():
            self._matrices = {layer: row_sliceable(adata, layer) for layer in modality.layers()}
        self.var = var_of(adata, modality.layer)
        own = unique_names(self.var.index)
        #: The names of the data's features, without the controls unless those were fitted.
        self.present = own[~is_control(self.var) | own.isin(modality.features)]
        #: Those of them that some samples lack.
        self.partial = self.present.intersection(own[has_gaps(self.var)], sort=False)
        left_out = self.partial[:0] if wide else self.partial
        self._features = pd.Index(modality.features) if modality.features else self.present.drop(left_out)
        #: For each fitted feature, its column in `adata`, or -1.
        self.columns = np.where(self._features.isin(left_out), -1, own.get_indexer(self._features))
        self._in_order = np.array_equal(self.columns, np.arange(len(own)))
        self._with_gaps = self._features.isin(self.partial) & wide
        self.values_per_row = sum(map(stored_per_row, self._matrices.values()))

    def fitted(self, rows: np.ndarray, seed: int) -> tuple[Measurements, AnnData]:
        """Give these measurements with a copy of their plugin that is fitted to a sample of `rows`, and that sample."""
        sample, fitted = self.sample(rows, seed), copy(self)
        sample.var = self.var.reset_index(drop=True).reindex(self.columns).set_axis(self._features)
        fitted.modality = fit_modality(self.modality, sample, seed)
        return fitted, sample

    def widened(self, known: PluginDescription | None = None) -> Measurements:
        """Give these measurements with the `partial` features too, by a plugin that is `known` or else fitted here.

        It keeps the fitted plugin's constants, such as the total to scale to, so that all outcomes share one scale.
        """
        plugin = copy(self.modality)
        if known and self.present.isin(known["features"]).all():
            plugin.features, plugin.state = known["features"], known["state"]
            return Measurements(self.key, self.adata, plugin, wide=True)
        plugin.features = []
        with self.named_errors():
            wide, _ = Measurements(self.key, self.adata, plugin, wide=True).fitted(np.arange(self.n_rows), 0)
        wide.modality.state |= {key: each for key, each in self.modality.state.items() if isinstance(each, str | float)}
        return wide

    def outcome(self, chunk: AnnData, covariates: np.ndarray) -> Matrix:
        """Give the plugin's outcome, NaN where a sample's panel lacks the feature."""
        values = self.modality.outcome(chunk, covariates)
        if (gaps := chunk.uns.get(_GAPS)) is None:
            return values
        return values + (gaps.toarray() if isinstance(values, np.ndarray) else gaps)

    def map(self, work: Callable[[Any, AnnData], Result], rows: np.ndarray | None = None) -> Iterator[Result]:
        """Yield ``work(rows, chunk)`` for each chunk of all rows, or of some. The chunks run in threads."""
        size = np.clip(len(self._features) / _MANY_FEATURES, _CHUNK_SIZE, 1)
        spans = row_slices(self.n_rows if rows is None else len(rows), self.values_per_row, size)
        return in_threads(
            lambda own: work(own, self.read(own)), (span if rows is None else rows[span] for span in spans)
        )

    def validate(self) -> None:
        """Show every chunk to the plugin, which raises for values that it cannot use."""
        with self.named_errors():
            list(self.map(lambda _, chunk: self.modality.validate(chunk)))

    def head(self) -> AnnData:
        return self.read(next(row_slices(self.n_rows, self.values_per_row, _CHUNK_SIZE)))

    def read(self, rows: slice | np.ndarray) -> AnnData:
        """Load the given rows, in the given order."""
        return self._wrap({layer: read_rows(matrix, rows) for layer, matrix in self._matrices.items()})

    def sample(self, rows: np.ndarray, seed: int, max_cells: int = 50_000) -> AnnData:
        """Load a random subset of `rows` that is small enough to learn preprocessing from, without empty cells."""
        size = min(max_cells, max(int(_SAMPLED_VALUES / self.values_per_row), 1000))
        rows = rows[subsample(np.arange(len(rows)), size, seed)]
        sample = self.read(rows)
        measured = self.is_measured(sample)
        if not measured.any():
            raise InputError(
                "Every cell is empty. Leave this modality out (--skip), or name the layer of its values (--layer)."
            )
        return sample if measured.all() else self.read(rows[measured])

    def is_measured(self, chunk: AnnData) -> np.ndarray:
        matrices = (chunk.X if layer is None else chunk.layers[layer] for layer in self._matrices)
        return np.any([np.diff(matrix.indptr) > 0 for matrix in matrices], axis=0)

    def richest_level(self, rows: np.ndarray, codes: np.ndarray) -> np.ndarray:
        """Give each fitted feature's highest mean over the levels of `codes`, and in a second row that level.

        `rows` and `codes` go by cell, with -1 for cells to leave out.
        """
        cells = np.flatnonzero((rows >= 0) & (codes >= 0))
        size = np.clip(_AVERAGED_VALUES / self.values_per_row / (codes.max() + 1), _MIN_AVERAGED, _MAX_AVERAGED)
        shuffled = pd.Series(np.random.default_rng(0).permutation(cells))
        cells = np.sort(shuffled.groupby(codes[shuffled]).head(int(size)).to_numpy())
        members = indicator(codes[cells], codes.max() + 1)
        # A level of a few cells is shrunk, or chance would make it the richest.
        sizes = members.getnnz(0).clip(_MIN_AVERAGED)
        means = (members.T @ self.main(self.read(rows[cells]))).toarray() / sizes[:, None]
        return np.stack([means.max(0), means.argmax(0)]).astype(np.float32)

    def witnesses(self, chunk: AnnData) -> np.ndarray:
        """Give one fitted feature of each cell, and its value, by which a later change to the matrix shows."""
        matrix = self.main(chunk)
        sizes, first = np.diff(matrix.indptr), matrix.indptr[:-1]
        features, values = np.append(matrix.indices, -1), np.append(matrix.data, 0)
        # Cells pick different features, so that some are left in any subset of them.
        offset = ((0.618 * sizes + 0.414 * np.abs(values[first])) % 1 * sizes).astype(int)
        picked = np.where(sizes > 0, first + offset, -1)
        return np.column_stack([features[picked], values[picked]])

    def main(self, chunk: AnnData) -> sparse.csr_matrix:
        layer = next(iter(self._matrices))
        return chunk.X if layer is None else chunk.layers[layer]

    def _argument(self, plugin: str) -> str:
        """Spell the `modalities` that give this one another plugin, and keep the rest."""
        return spelt_choice(self._chosen, self.key, plugin)

    @contextmanager
    def named_errors(self) -> Iterator[None]:
        """Say which modality an error is about, and where its raw counts may be."""
        try:
            yield
        except InputError as error:
            remedy = f" {self._layer_of_counts() or self._other_plugins()}" if isinstance(error, NotCountsError) else ""
            raise InputError(f"{f'Modality {self.key!r}: ' if self.key else ''}{error}{remedy}") from error

    def transformed_error(self, then: float, now: float) -> InputError:
        return InputError(
            f"The values of {self.key or 'X'} were normalised or transformed after the fit: {then:.4g} is now "
            f"{now:.4g}. {self._layer_of_counts() or 'Put the raw counts or intensities back.'} To use the values as "
            f"they are, pass {self._argument(repr('continuous'))}."
        )

    def _layer_of_counts(self) -> str | None:
        prefix = f"{self.key}=" if self.key else ""
        for layer in layer_names(self.adata):
            head = as_csr(matrix_of(self.adata, layer)[:500])
            if (
                head.nnz
                and np.isfinite(head.data).all()
                and not (evidence_against_counts(head) or doubt_about_counts(head))
            ):
                where = "Its .raw" if is_raw(self.adata, layer) else f"layers[{layer!r}]"
                argument = self._argument(spelt_plugin(self.modality, layer=layer))
                return f"{where} holds counts: pass {argument} (--layer {quote(prefix + layer)})."
        return None

    def _other_plugins(self) -> str:
        prefix = f"{self.key}=" if self.key else ""
        as_they_are, as_stains = (
            f"{self._argument(repr(plugin))} (run --modality {quote(prefix + plugin)})"
            for plugin in ("continuous", "protein")
        )
        return (
            f"Put raw counts in X or a layer, rounded if they were corrected. Or fit with {as_they_are} to use the "
            f"values as they are, or with {as_stains} if they are intensities."
        )

    def _wrap(self, matrices: dict[str | None, sparse.csr_matrix]) -> AnnData:
        if not self._in_order:
            for layer, matrix in matrices.items():
                matrix.resize(matrix.shape[0], matrix.shape[1] + 1)  # an empty last column for absent features
                matrices[layer] = matrix[:, self.columns].sorted_indices()
        gaps = [_take_gaps(matrix, self._with_gaps) for matrix in matrices.values() if self._with_gaps.any()]
        layers = {layer: matrix for layer, matrix in matrices.items() if layer is not None}
        shape = None if None in matrices else next(iter(matrices.values())).shape
        var, uns = pd.DataFrame(index=self._features), {_GAPS: gaps[0]} if gaps else None
        return AnnData(matrices.get(None), var=var, uns=uns, layers=layers, shape=shape)


def _take_gaps(matrix: sparse.csr_matrix, columns: np.ndarray) -> sparse.csr_matrix:
    """Move the NaN in the marked columns to a matrix of their own, as plugins read only numbers."""
    gaps, unmeasured = matrix.copy(), np.isnan(matrix.data) & columns[matrix.indices]
    matrix.data[unmeasured], gaps.data[~unmeasured] = 0, 0
    matrix.eliminate_zeros()
    gaps.eliminate_zeros()
    return gaps


def row_sliceable(adata: AnnData, layer: str | None) -> Any:
    remedy = "Say where the values are with smo.modality(..., layer=...), None for X, or with --layer."
    matrix = matrix_of(adata, layer, remedy)
    if matrix is None:
        raise InputError(
            f"X is empty. Name one of the layers {layer_names(adata)} with smo.modality(..., layer=...) or --layer."
        )
    if matrix.dtype.kind not in "biuf":
        raise InputError(f"The matrix holds {matrix.dtype} values. Make it numeric, as in X.astype('float32').")
    return by_rows(matrix)
