"""What training adds to the closed-form stage: python benchmarks/network.py [STUDY ...] [--seeds 3]."""

import numpy as np
from common import yardstick
from scipy.spatial import KDTree

scores = yardstick("scores")


def nonlinear_causes(cells, kind):
    """Give three causes, which follow the neighbours' types or, for "fields", smooth fields and cell states."""
    nearest = KDTree(cells.xy).query(cells.xy, 21)[1][:, 1:]

    def count(cell_type, size):
        return (cells.cell_type[nearest[:, :size]] == cell_type).sum(1)

    if kind == "contact":
        return [count(7, 6) >= 2, (count(5, 6) > 0) & (count(6, 6) > 0), count(6, 6) == 0]
    if kind == "wider":
        return [count(7, 12) >= 2, (count(5, 15) - 1.1) * (count(6, 15) - 1.1), (count(5, 8) > 0) ^ (count(7, 8) > 0)]
    state = cells.programs[nearest[:, :10], 0].mean(1)
    return [cells.causes[:, 1] > 0.5, cells.causes[:, 0] * count(7, 10), state > 0.2]


def nonlinear_tissue(kind, seed, n_cells=6000):
    module, rng = yardstick("tissue"), np.random.default_rng(seed)
    cells = module.place_cells(rng, n_cells)
    causes = np.column_stack(nonlinear_causes(cells, kind)).astype(float)
    cells.causes = ((causes - causes.mean(0)) / causes.std(0)).clip(-3, 3)
    return module.assay(rng, cells, [f"gene{i}" for i in range(500)], [0, 1, 2], 400, 0.4)
