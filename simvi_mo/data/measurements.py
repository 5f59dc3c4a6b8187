"""Read one modality's matrices in chunks of cells, from memory or from disk."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from copy import copy
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse

from simvi_mo._utils.matrices import as_csr
from simvi_mo._utils.streaming import by_rows, read_rows, row_slices, stored_per_row
from simvi_mo.errors import InputError, not_found
from simvi_mo.plugin.contract import Modality
from simvi_mo.plugin.counts import NotCountsError, evidence_against_counts
from simvi_mo.plugin.lifecycle import fit_modality


class Measurements:
    """An AnnData as its modality sees it: small in-memory copies, with the fitted features in the fitted order."""

    def __init__(self, key: str, adata: AnnData, modality: Modality) -> None:
        self.key, self.adata, self.modality = key, adata, modality
        self.n_rows = adata.n_obs
        with self.named_errors():
            self._matrices = {layer: row_sliceable(adata, layer) for layer in modality.layers()}
        own = unique_names(adata.var_names)
        features = pd.Index(modality.features) if modality.features else own
        self._var = pd.DataFrame(index=features)
        #: For each fitted feature, its column in `adata`, or -1.
        self.columns = own.get_indexer(features)
        self._in_order = own.equals(features)
        self.values_per_row = sum(map(stored_per_row, self._matrices.values()))

    def fitted(self, rows: np.ndarray, seed: int) -> tuple[Measurements, AnnData]:
        """Give these measurements with a copy of their plugin that is fitted to a sample of `rows`, and that sample."""
        sample, fitted = self.sample(rows, seed), copy(self)
        fitted.modality = fit_modality(self.modality, sample, seed)
        return fitted, sample

    def chunks(self) -> Iterator[tuple[slice, AnnData]]:
        for rows in row_slices(self.n_rows, self.values_per_row):
            yield rows, self._wrap({layer: read_rows(matrix, rows) for layer, matrix in self._matrices.items()})

    def read(self, rows: np.ndarray) -> AnnData:
        """Load the given rows, in the given order."""
        return self._wrap({layer: read_rows(matrix, rows) for layer, matrix in self._matrices.items()})

    def sample(self, rows: np.ndarray, seed: int, max_cells: int = 50_000, max_values: int = 60_000_000) -> AnnData:
        """Load a random subset of `rows` that is small enough to learn preprocessing from, without empty cells."""
        size = min(max_cells, max(int(max_values / self.values_per_row), 1000))
        if len(rows) > size:
            rows = rows[np.sort(np.random.default_rng(seed).choice(len(rows), size, replace=False))]
        sample = self.read(rows)
        measured = self.is_measured(sample)
        if not measured.any():
            raise InputError("Every cell is empty. Leave this modality out, or name the layer that holds its values.")
        return sample if measured.all() else self.read(rows[measured])

    def is_measured(self, chunk: AnnData) -> np.ndarray:
        matrices = (chunk.X if layer is None else chunk.layers[layer] for layer in self._matrices)
        return np.any([np.diff(matrix.indptr) > 0 for matrix in matrices], axis=0)

    @contextmanager
    def named_errors(self) -> Iterator[None]:
        """Say which modality an error is about, and where its raw counts may be."""
        try:
            yield
        except InputError as error:
            remedy = f" {self._where_counts_are()}" if isinstance(error, NotCountsError) else ""
            raise InputError(f"{f'Modality {self.key!r}: ' if self.key else ''}{error}{remedy}") from error

    def _where_counts_are(self) -> str:
        for layer, matrix in self.adata.layers.items():
            head = as_csr(matrix[:500])
            if layer is not None and head.nnz and np.isfinite(head.data).all() and not evidence_against_counts(head):
                return f"layers[{layer!r}] holds counts: pass smo.modality(..., layer={layer!r}), or --layer {layer}."
        if self.adata.raw is not None and not evidence_against_counts(as_csr(self.adata.raw.X[:500])):
            return "Its .raw holds counts: use adata.raw.to_adata()."
        choice, option = ({self.key: "continuous"}, f"{self.key}=") if self.key else ("continuous", "")
        return (
            f"Put raw counts in X or a layer. To use the values as they are, fit with modalities={choice!r}, or "
            f"--modality {option}continuous."
        )

    def _wrap(self, matrices: dict[str | None, sparse.csr_matrix]) -> AnnData:
        if not self._in_order:
            for layer, matrix in matrices.items():
                matrix.resize(matrix.shape[0], matrix.shape[1] + 1)  # an empty last column for absent features
                matrices[layer] = matrix[:, self.columns].sorted_indices()
        n_rows = next(iter(matrices.values())).shape[0]
        layers = {layer: matrix for layer, matrix in matrices.items() if layer is not None}
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # about numbering the rows
            return AnnData(matrices.get(None), pd.DataFrame(index=range(n_rows)), self._var.copy(), layers=layers)


def unique_names(names: pd.Index) -> pd.Index:
    """Number repeated feature names as anndata does: A, A-1, A-2."""
    from anndata.utils import make_index_unique

    return make_index_unique(pd.Index(names.astype(str).to_numpy(object)))


def row_sliceable(adata: AnnData, layer: str | None) -> Any:
    if layer is not None and layer not in adata.layers:
        remedy = "Say where the values are with smo.modality(..., layer=...), None for X, or with --layer."
        raise not_found(layer, "layers", [name for name in adata.layers if name is not None], remedy)
    matrix = adata.X if layer is None else adata.layers[layer]
    if matrix is None:
        raise InputError(f"X is empty. Name one of the layers {list(adata.layers)} with smo.modality(..., layer=...).")
    if matrix.dtype.kind not in "biuf":
        raise InputError(f"The matrix holds {matrix.dtype} values. Make it numeric, as in X.astype('float32').")
    return by_rows(matrix)
