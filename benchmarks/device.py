"""The time of a fit on the CPU and on a GPU, and how far their embeddings differ: python benchmarks/device.py."""

import time

import numpy as np
import torch
from common import QUIET, show

import simvi_mo as smo

SIZES = [(3000, 300, 2000), (50_000, 1000, 0), (200_000, 300, 0)]

if __name__ == "__main__":
    for device in ("cpu", "cuda"):  # imports, compilation and the GPU's start are not timed
        smo.fit(smo.datasets.simulate(600), config=QUIET, device=device)
    for n_cells, n_genes, n_peaks in SIZES:
        data, seconds = smo.datasets.simulate(n_cells, n_genes, n_peaks, n_proteins=0, store_effects=False), {}
        for device in ("cpu", "cuda"):
            start = time.perf_counter()
            model = smo.fit(data, config=QUIET, device=device)
            seconds[device] = time.perf_counter() - start
        again = model.transform(data.copy(), device="cpu")
        apart = max(np.abs(again.obsm[slot] - data.obsm[slot]).max() for slot in ("X_intrinsic", "X_spatial"))
        sizes = {"cells": n_cells, "genes": n_genes, "peaks": n_peaks, "threads": torch.get_num_threads()}
        show(gpu=torch.cuda.get_device_name(), **sizes, **seconds, largest_difference=f"{apart:.1e}")
