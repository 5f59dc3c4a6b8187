"""Assemble batches whose cost does not depend on the number of cells."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from simvi_mo._utils.matrices import Matrix, dense
from simvi_mo.vae.rings import Rings


@dataclass
class Batch:
    """Some tiles' cells, followed, for attention, by those of their neighbours that lie outside them."""

    #: For all rows: each modality's input, rows × modalities observed, and the batch (-1 if unseen).
    inputs: list[Tensor]
    observed: Tensor
    batch: Tensor
    #: From here on, for the tiles' cells only. Their neighbours as rows of this batch, padded with -1.
    neighbours: Tensor
    treatment: Tensor
    #: What `Rings` gives; no columns if the network does not read it.
    rings: Tensor
    #: The response directions with each stratum's mean removed, at unit variance unless they are faint.
    response: Tensor
    #: What a linear map of both embeddings must restore; no columns outside training.
    anchor: Tensor
    #: The whitened profile, which the spatial embedding must predict; likewise.
    deviation: Tensor
    group: Tensor
    label: Tensor
    covariates: list[Tensor]
    #: For each modality, the targets of the cells that have it.
    targets: list[dict[str, Tensor]]

    @property
    def n_cells(self) -> int:
        return len(self.neighbours)


@dataclass
class Targets:
    """One modality's targets, loaded for the training cells only."""

    matrices: dict[str, Matrix]
    #: Each cell's row in the matrices.
    row: np.ndarray
    keep_sparse: bool


@dataclass
class Cells:
    """All that the network reads, by cell."""

    inputs: list[Matrix]
    observed: np.ndarray
    covariates: list[np.ndarray]
    batch: np.ndarray
    group: np.ndarray
    label: np.ndarray
    treatment: np.ndarray
    response: np.ndarray
    anchor: np.ndarray
    deviation: np.ndarray
    graph: sparse.csr_matrix
    #: Whether the network has attention, and so must encode the neighbours too.
    attends: bool
    rings: Rings | None
    targets: list[Targets] = field(default_factory=list)

    def assemble(self, cells: np.ndarray, device: torch.device) -> Batch:
        """Gather `cells` and their neighbours."""
        edges = self.graph[cells] if self.attends else sparse.csr_matrix((len(cells), 1))
        degree = np.diff(edges.indptr)
        rows = np.concatenate([cells, np.setdiff1d(edges.indices, cells)])
        order = np.argsort(rows)
        table = np.full((len(cells), max(degree.max(), 1)), -1)
        table[np.arange(table.shape[1]) < degree[:, None]] = order[np.searchsorted(rows[order], edges.indices)]

        def tensor(values: np.ndarray) -> torch.Tensor:
            return torch.from_numpy(values.astype(np.int64) if values.dtype.kind == "i" else values).to(device)

        targets = []
        for seen, target in zip(self.observed[cells].T, self.targets, strict=False):
            picked = {name: matrix[target.row[cells[seen]]] for name, matrix in target.matrices.items()}
            targets.append({name: as_tensor(part, target.keep_sparse).to(device) for name, part in picked.items()})
        return Batch(
            inputs=[as_tensor(values[rows], False).to(device) for values in self.inputs],
            observed=tensor(self.observed[rows]),
            batch=tensor(self.batch[rows]),
            neighbours=tensor(table),
            treatment=tensor(self.treatment[cells]),
            rings=tensor(self.rings.of(cells) if self.rings else np.zeros((len(cells), 0), np.float32)),
            anchor=tensor(self.anchor[cells]),
            deviation=tensor(self.deviation[cells]),
            response=tensor(self.response[cells]),
            group=tensor(self.group[cells]),
            label=tensor(self.label[cells]),
            covariates=[tensor(values[cells]) for values in self.covariates],
            targets=targets,
        )


def as_tensor(matrix: Matrix, keep_sparse: bool) -> torch.Tensor:
    """Turn a batch of a target matrix into the tensor that a decoder gets."""
    if not keep_sparse or isinstance(matrix, np.ndarray):
        return torch.tensor(dense(matrix))
    matrix = matrix.tocsr()
    matrix.sum_duplicates()
    index = np.stack([np.repeat(np.arange(matrix.shape[0]), np.diff(matrix.indptr)), matrix.indices])
    values = torch.from_numpy(matrix.data.astype(np.float32))
    return torch.sparse_coo_tensor(
        torch.from_numpy(index), values, matrix.shape, is_coalesced=True, check_invariants=False
    )
