"""Speed as ratios within one run, and on inputs of other shapes: python benchmarks/ratios.py [STUDY ...].

Each measurement but those of `moran` runs in a fresh process. `first_release` needs a git clone.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import anndata as ad
import mudata
import numpy as np
import pandas as pd
from common import QUIET, command, folder, memory_gb, run_studies, show, yardstick
from scipy import sparse
from speed import apart, timed, tissue_file

import simvi_mo as smo

FIRST_RELEASE = "dca1d5b"
TIMED_FIT = """
import sys, time, torch, simvi_mo as smo
data, start = smo.io.read(sys.argv[1]), time.perf_counter()
smo.fit(data, config={"progress": False})
fitted = time.perf_counter()
smo.spatial_effects(data)
print(fitted - start, time.perf_counter() - fitted)
"""


def _seconds(path, **environment):
    """Give those of the fit and of the effects."""
    run = [sys.executable, "-P", "-c", TIMED_FIT, path]
    return np.array(
        subprocess.check_output(run, env=os.environ | environment, stderr=subprocess.DEVNULL).split(), float
    )


def _show_ratios(case, before, after):
    ratios = {"fit": before[0] / after[0], "effects": before[1] / after[1], "total": before.sum() / after.sum()}
    show(case=case, before=before.round(1).tolist(), after=after.round(1).tolist(), **ratios)


def first_release(seeds):
    path = tissue_file(cells=56_761, genes=960, seed=seeds[0])
    with tempfile.TemporaryDirectory() as old:
        source = subprocess.check_output(["git", "archive", FIRST_RELEASE], cwd=Path(__file__).parents[1])
        subprocess.run(["tar", "-x", "-C", old], input=source, check=True)
        for threads in "21":
            before = _seconds(path, OMP_NUM_THREADS=threads, PYTHONPATH=f"{old}:{old}/plugins")
            _show_ratios(f"beside {FIRST_RELEASE}, {threads} threads", before, _seconds(path, OMP_NUM_THREADS=threads))


def two_cores(seeds):
    path = tissue_file(cells=500_000, genes=300, seed=seeds[0])
    _show_ratios("500,000 x 300, two cores over one", *(_seconds(path, OMP_NUM_THREADS=threads) for threads in "12"))


def _morans_i(data, graph):
    import scanpy as sc
    from sklearn.neighbors import kneighbors_graph

    values = ad.AnnData(data.X.copy(), data.obs, obsm={"spatial": data.obsm["spatial"]})
    sc.pp.normalize_total(values)
    sc.pp.log1p(values)
    for name in values.obs["cell_type"].unique():
        own = values[values.obs["cell_type"] == name].copy()
        if graph == "scanpy":
            sc.pp.neighbors(own, 10, use_rep="spatial", transformer="sklearn")
        else:
            own.obsp["connectivities"] = sparse.csr_matrix(kneighbors_graph(own.obsm["spatial"], 10))
        sc.metrics.morans_i(own)


def moran(seeds):
    """The methods take turns, so that a change in the machine's speed meets all of them."""
    data, rounds = smo.io.read(tissue_file(cells=56_761, genes=960, seed=seeds[0])), [{} for _ in range(4)]
    smo.fit(data, config=QUIET)
    for found in rounds:
        with timed(found, "spatial_effects"):
            smo.spatial_effects(data, by="cell_type")
        for graph in ("scanpy", "scikit-learn"):
            with timed(found, f"morans_i_on_{graph}"):
                _morans_i(data, graph)
    show(case="first call", **rounds[0])
    show(case="median of three later calls", **pd.DataFrame(rounds[1:]).median())


def _molecules(rng, cell_type, names, depth):
    """Draw each cell's molecules from its type's profile, which is quick for any number of features."""
    markers = rng.random((8, len(names))) < 0.25
    rates = np.exp(rng.normal(0, 1.2, len(names)) + rng.normal(0, 1.2, markers.shape) * markers)
    sizes, parts = rng.poisson(depth * rng.lognormal(0, 0.35, len(cell_type))), []
    for code, own in enumerate(rates):
        counts = sizes[cell_type == code]
        drawn = np.repeat(np.arange(len(names), dtype=np.int32), rng.multinomial(counts.sum(), own / own.sum()))
        layout = np.ones(len(drawn), np.float32), rng.permutation(drawn), np.append(0, counts.cumsum())
        parts.append(sparse.csr_matrix(layout, (len(counts), len(names))))
        parts[-1].sum_duplicates()
    order = np.argsort(np.argsort(cell_type, kind="stable"))
    return ad.AnnData(sparse.vstack(parts, "csr")[order], var=pd.DataFrame(index=names))


def _write_shape(name, path, seed):
    rng = np.random.default_rng(seed)
    cells = yardstick("tissue").place_cells(rng, {"prime": 500_000, "multiome": 20_000, "intensities": 200_000}[name])

    def assay(pattern, n_features, depth):
        return _molecules(rng, cells.cell_type, [pattern.format(at, at + 1) for at in range(n_features)], depth)

    if name == "multiome":
        modalities = {"rna": assay("gene{}", 20_000, 3000), "atac": assay("chr1:{}000-{}000", 150_000, 5000)}
    elif name == "prime":
        modalities = {"rna": assay("gene{}", 5000, 200)}
    else:
        logs = rng.normal(5, 1, (8, 40))[cells.cell_type] + rng.normal(0, 0.5, (len(cells.xy), 40))
        modalities = {"protein": ad.AnnData(np.exp(logs, dtype=np.float32))}
    data = mudata.MuData(modalities)
    data.obsm["spatial"] = cells.xy
    smo.io.write(data, path)


def _shape(path, most_features):
    import torch  # noqa: F401

    found = {}
    with timed(found, "read"):
        data = smo.io.read(path)
    with timed(found, "fit"):
        smo.fit(data, config=QUIET)
    for key, adata in data.mod.items():
        features = adata.var_names[:most_features]
        with timed(found, f"effects_on_{len(features)}_of_{key}"):
            smo.spatial_effects(data, key, features=features)
    return found | {"peak_gb": memory_gb()}


def shape_file(name, seed):
    if not (path := folder("SIMVI_MO_SCRATCH") / f"{name}_{seed}.h5mu").exists():
        apart(_write_shape, name, path, seed)
    return path


def prime(seeds):
    show(case="500,000 x 5,000, 200 counts a cell", **apart(_shape, shape_file("prime", seeds[0]), 500))


def spots(seeds):
    show(case="20,000 x (20,000 genes + 150,000 peaks)", **apart(_shape, shape_file("multiome", seeds[0]), 5000))


def intensities(seeds):
    path = shape_file("intensities", seeds[0])
    show(case="200,000 x 40 intensities", **apart(_shape, path, 40))
    with tempfile.TemporaryDirectory() as results:
        show(case="the same by simvi-mo run", **command("-m", "simvi_mo", "run", path, "-o", results, "--quiet"))


if __name__ == "__main__":
    run_studies([first_release, moran, two_cores, prime, spots, intensities], 1)
