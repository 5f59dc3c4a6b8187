"""Time motif scanning, deviations and differential peaks beside muon, pychromvar and scanpy.

    pip install muon MOODS-python pychromvar
    python benchmarks/regulatory_speed.py [scan] [deviations] [differential] [--cells N] [--peaks P] ...

Each measurement runs in a fresh process after a small warm-up, which keeps imports and compilation out of the time.
``extra_gb`` is the process's peak memory less what it held with the input loaded.
"""

import argparse
import json
import multiprocessing
import resource
import sys
import tempfile
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import anndata as ad
import numpy as np
import pandas as pd
import psutil
from scipy import sparse

import simvi_mo as smo

WIDTH = 500


def peak_table(n_peaks):
    return pd.DataFrame(index=[f"chr1:{WIDTH * i}-{WIDTH * (i + 1)}" for i in range(n_peaks)])


def random_sequences(n_peaks):
    rng = np.random.default_rng(0)
    letters = np.frombuffer(b"ATGC", np.uint8)
    return [
        letters[2 * (rng.random(WIDTH) < gc) + rng.integers(2, size=WIDTH)].tobytes().decode()
        for gc in rng.uniform(0.35, 0.65, n_peaks)
    ]


def random_counts(n_cells, n_peaks, density):
    """Draw counts in which a tenth of the peaks is twice as open in every other cell, without a dense matrix."""
    rng = np.random.default_rng(0)
    rates = rng.lognormal(0, 0.9, n_peaks)
    rates = density * rates / rates.mean() * np.where(np.outer([0, 1], np.arange(n_peaks) % 10 == 0), 2, 1)
    size = int(1.2 * n_cells * rates[1].sum())
    values, columns, offsets = np.empty(size, np.float32), np.empty(size, np.int32), [0]
    for cell, depth in enumerate(rng.lognormal(-0.06, 0.35, n_cells)):
        row = rng.poisson(depth * rates[cell % 2])
        found = np.flatnonzero(row)
        span = slice(offsets[-1], offsets[-1] + len(found))
        values[span], columns[span] = row[found], found
        offsets.append(span.stop)
    counts = sparse.csr_matrix((values[: offsets[-1]], columns[: offsets[-1]], offsets), (n_cells, n_peaks))
    obs = pd.DataFrame({"state": pd.Categorical(np.arange(n_cells) % 2).rename_categories(str)}).rename(str)
    return ad.AnnData(counts, obs, peak_table(n_peaks))


def write_genome(n_peaks, folder):
    path = Path(folder) / "genome.fa"
    path.write_text(">chr1\n" + "\n".join(random_sequences(n_peaks)) + "\n")
    return path


def scan(tool, n_cells, n_peaks, options, folder):
    """Ours reads the FASTA file and both strands; muon is given the sequences, and reads one strand."""
    if tool == "simvi_mo":
        adata, genome = ad.AnnData(var=peak_table(n_peaks)), write_genome(n_peaks, folder)
        return lambda: smo.tl.scan_motifs(adata, genome, release=options.release)
    from muon import atac

    motifs, sequences = smo.tl.load_motifs(release=options.release), random_sequences(n_peaks)
    matrices = [np.log(4 * motif.probabilities).tolist() for motif in motifs]
    ids = [motif.id for motif in motifs]
    return lambda: atac.tl.scan_sequences(sequences, matrices=matrices, motifs=ids, pvalue=5e-5)


def deviations(tool, n_cells, n_peaks, options, folder):
    adata = random_counts(n_cells, n_peaks, options.density)
    matches = smo.tl.scan_motifs(adata, write_genome(n_peaks, folder), release=options.release)
    if tool == "simvi_mo":
        return lambda: smo.tl.motif_deviations(adata, matches=matches)
    import pychromvar

    adata.var["gc_bias"], adata.uns["motif_name"] = matches.peaks["gc"], list(matches.motifs.index)
    adata.varm["motif_match"] = matches.hits.toarray().astype(np.uint8)
    adata = adata[:, adata.X.getnnz(0) > 0].copy()  # it takes the log of each peak's total

    def run():
        pychromvar.get_bg_peaks(adata)
        return pychromvar.compute_deviations(adata, n_jobs=1)  # its matrix products are threaded

    return run


def differential(tool, n_cells, n_peaks, options, folder):
    """Scanpy is given values that are already normalised."""
    adata = random_counts(n_cells, n_peaks, options.density)
    if tool == "simvi_mo":
        return lambda: smo.tl.differential(adata, groupby="state", group="1")
    import scanpy as sc

    sc.pp.normalize_total(adata)
    sc.pp.log1p(adata)
    return lambda: sc.tl.rank_genes_groups(adata, "state", groups=["1"], method="wilcoxon")


TASKS = {"scan": (scan, "muon"), "deviations": (deviations, "pychromvar"), "differential": (differential, "scanpy")}


def measure(task, tool, n_cells, options):
    warnings.simplefilter("ignore")
    prepare = TASKS[task][0]
    with tempfile.TemporaryDirectory() as folder:
        prepare(tool, 100, 1000, options, folder)()
        run = prepare(tool, n_cells, options.peaks, options, folder)
        held, start = psutil.Process().memory_info().rss, time.perf_counter()
        run()
        seconds = time.perf_counter() - start
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    sizes = {"peaks": options.peaks} | ({} if task == "scan" else {"cells": n_cells})
    figures = {"seconds": round(seconds, 2), "peak_gb": round(peak / 1e9, 2), "extra_gb": round((peak - held) / 1e9, 2)}
    return {"task": task, "tool": tool, **sizes, **figures}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tasks", nargs="*", help=f"any of {', '.join(TASKS)}; by default all")
    parser.add_argument("--cells", type=int, default=20_000)
    parser.add_argument("--peaks", type=int, default=100_000)
    parser.add_argument("--density", type=float, default=0.05, help="mean count per cell and peak")
    parser.add_argument("--release", default=None, help="of JASPAR; by default the newest")
    parser.add_argument("--pychromvar-cells", type=int, default=2000, help="it holds dense cells × peaks matrices")
    parser.add_argument("--scanpy-cells", type=int, default=20_000)
    options = parser.parse_args()

    def isolated(task, tool, n_cells):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            return pool.submit(measure, task, tool, n_cells, options).result()

    for task in options.tasks or TASKS:
        peer = TASKS[task][1]
        shared_cells = min(options.cells, vars(options).get(f"{peer}_cells", options.cells))
        for n_cells in dict.fromkeys([options.cells, shared_cells]):
            ours = isolated(task, "simvi_mo", n_cells)
            print(json.dumps(ours), flush=True)
        theirs = isolated(task, peer, shared_cells)
        print(json.dumps(theirs | {"times_slower": round(theirs["seconds"] / ours["seconds"], 1)}), flush=True)


if __name__ == "__main__":
    main()
