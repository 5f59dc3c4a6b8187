"""Run a trained network over all cells, tile by tile."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from scipy import sparse

from simvi_mo._utils.arrays import chunks
from simvi_mo._utils.progress import logger, progress
from simvi_mo._utils.threads import in_threads
from simvi_mo.fitting.cells import PreparedCells
from simvi_mo.vae.network import Network

_CELLS_PER_PASS = 4096


class Embeddings(NamedTuple):
    """The posterior means."""

    intrinsic: np.ndarray
    spatial: np.ndarray


def embed(network: Network, prepared: PreparedCells, device: torch.device, size: int = _CELLS_PER_PASS) -> Embeddings:
    n_cells = len(prepared.layout.tile)
    intrinsic = np.empty((n_cells, network.config.n_intrinsic), np.float32)
    spatial = np.empty((n_cells, network.config.n_spatial), np.float32)
    for rows, z, s, _ in _passes(network, prepared, device, size):
        intrinsic[rows], spatial[rows] = z, s
    return Embeddings(intrinsic, spatial)


def attention_matrix(network: Network, prepared: PreparedCells, device: torch.device) -> sparse.csr_matrix:
    matrix = prepared.cells.graph.copy()
    if not prepared.cells.attends:
        logger.warning("This model has no attention, so its weights are equal. Fit with Config(attention=True).")
        matrix.data /= np.repeat(matrix.getnnz(1), matrix.getnnz(1))
        return matrix
    for rows, _, _, weights in _passes(network, prepared, device, _CELLS_PER_PASS):
        rank = np.arange(weights.shape[1])
        present = rank < (matrix.indptr[rows + 1] - matrix.indptr[rows])[:, None]
        matrix.data[(matrix.indptr[rows, None] + rank)[present]] = weights[present]
    return matrix


def _passes(
    network: Network, prepared: PreparedCells, device: torch.device, size: int
) -> Iterator[tuple[np.ndarray, ...]]:
    network = network.to(device).eval()
    order = np.argsort(prepared.layout.tile, kind="stable")
    parts = [order[part] for part in chunks(len(order), size)]

    @torch.no_grad()
    def encode(rows: np.ndarray) -> tuple[np.ndarray, ...]:
        intrinsic, spatial, weights = network.encode(prepared.cells.assemble(rows, device))
        return rows, intrinsic.mean.cpu().numpy(), spatial.mean.cpu().numpy(), weights.cpu().numpy()

    return iter(progress(in_threads(encode, parts), "embedding", show=network.config.progress, total=len(parts)))
