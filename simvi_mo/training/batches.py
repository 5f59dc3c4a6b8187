"""Assemble batches whose cost does not depend on the number of cells."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np
import torch
from scipy import sparse

from simvi_mo.data.measurements import as_tensor
from simvi_mo.model.batch import Batch
from simvi_mo.plugin.matrices import Matrix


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
    graph: sparse.csr_matrix
    targets: list[Targets] = field(default_factory=list)

    def assemble(self, cells: np.ndarray, device: torch.device) -> Batch:
        """Gather `cells` and their neighbours."""
        edges = self.graph[cells]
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
            anchor=tensor(self.anchor[cells]),
            response=tensor(self.response[cells]),
            group=tensor(self.group[cells]),
            label=tensor(self.label[cells]),
            covariates=[tensor(values[cells]) for values in self.covariates],
            targets=targets,
        )
