"""Time every public feature, with peak memory and quality: python benchmarks/speed.py [CASE ...].

Each measurement runs in a fresh process. A fit's time includes its first imports, but not reading the input or
importing torch. Simulated inputs are kept in the folder SIMVI_MO_SCRATCH, if that is set, and need 6 GB.
"""

import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from multiprocessing import get_context
from pathlib import Path

import numpy as np
from common import QUIET, command, memory_gb, run_peer, run_studies, show, tissue, yardstick
from scipy import sparse

import simvi_mo as smo


def apart(function, *args):
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


@contextmanager
def timed(results, name):
    start = time.perf_counter()
    yield
    results[f"{name}_s"] = time.perf_counter() - start


def _write_tissue(path, options):
    adata = tissue(**options)
    if adata.n_obs > 100_000:
        del adata.obsm["true_effect"]
    smo.io.write(adata, path)


def tissue_file(**options):
    path = Path(os.environ["SIMVI_MO_SCRATCH"]) / ("_".join(map(str, options.values())) + ".h5ad")
    if not path.exists():
        apart(_write_tissue, path, options)
    return path


def _fit_and_effects(path, backed=False):
    import torch  # noqa: F401

    adata, found = smo.io.read(path, backed=backed), {}
    with timed(found, "fit"):
        smo.fit(adata, config=QUIET)
    found["fit_gb"] = memory_gb()
    with timed(found, "effects"):
        effects = smo.spatial_effects(adata)
        if "true_effect" in adata.obsm:
            effects.values()
    found["peak_gb"] = memory_gb()
    scores, truth, some = yardstick("scores"), adata.var["is_spatial"].to_numpy(), slice(20_000)
    for name, slot in {"cause_r2": "X_spatial", "leak": "X_intrinsic"}.items():
        found[name] = scores.cause_r2(adata.obsm[slot][some], adata.obsm["true_causes"][some]).mean()
    found["type_knn"] = scores.label_scores(adata.obsm["X_intrinsic"][some], adata.obs["cell_type"][some])["knn"]
    return found | scores.calling_scores(effects.table["r2_spatial"], effects.table["qval"], truth)


def _run_command(path, *options):
    with tempfile.TemporaryDirectory() as folder:
        return command("-m", "simvi_mo", "run", path, "-o", folder, "--quiet", *options)


def _beside_peer(name, path, seeds):
    ours = apart(_fit_and_effects, path)
    show(case=name, **ours)
    show(case=name, interface="simvi-mo run", **apart(_run_command, path))
    if "SIMVI_MO_PEER" in os.environ:
        peer = run_peer(smo.io.read(path), "--estimate", "--seed", seeds[0])[0]
        ratios = {"fit": peer["fit_seconds"] / ours["fit_s"], "effects": peer["effect_seconds"] / ours["effects_s"]}
        show(case=name, method="simvi", **peer, **{f"times_our_{step}": ratio for step, ratio in ratios.items()})


def wide(seeds):
    _beside_peer("11,059 x 4,000", tissue_file(cells=11_059, genes=4000, depth=600, seed=seeds[0]), seeds)


def cosmx(seeds):
    _beside_peer("56,761 x 960", tissue_file(cells=56_761, genes=960, seed=seeds[0]), seeds)


def scvi(seeds):
    """Time two epochs of scVI, and scale them to its default number."""
    import scvi

    adata, found = smo.io.read(tissue_file(cells=56_761, genes=960, seed=seeds[0])), {}
    few = adata[:500].copy()
    scvi.model.SCVI.setup_anndata(few)
    scvi.model.SCVI(few).train(1, enable_progress_bar=False)
    scvi.model.SCVI.setup_anndata(adata)
    with timed(found, "two_epochs"):
        scvi.model.SCVI(adata).train(2, enable_progress_bar=False)
    epochs = round(20_000 / adata.n_obs * 400)
    show(case="56,761 x 960", method="scVI", epochs=epochs, fit_s=found["two_epochs_s"] * epochs / 2)


def tenfold(seeds):
    show(case="567,610 x 960", **apart(_fit_and_effects, tissue_file(cells=567_610, genes=960, seed=seeds[0])))


def from_disk(seeds):
    path = tissue_file(cells=2_000_000, genes=500, seed=seeds[0])
    show(case="2,000,000 x 500, backed", **apart(_fit_and_effects, path, True))


def _many_peaks(seed):
    adata, rng, found = tissue(cells=50_000, genes=100, seed=seed), np.random.default_rng(seed), {}
    smo.fit(adata, config=QUIET)
    columns = rng.integers(1, 66, (adata.n_obs, 3000), np.int32)
    np.minimum(columns.cumsum(1, out=columns), 99_999, out=columns)
    starts = np.arange(0, columns.size + 1, 3000, np.int32)
    peaks = sparse.csr_matrix((np.ones(columns.size, np.float32), columns.ravel(), starts), (adata.n_obs, 100_000))
    before = memory_gb("VmRSS")
    with timed(found, "effects"):
        table = smo.spatial_effects(adata, peaks).table
    return found | {"extra_gb": memory_gb() - before, "p_below_0.05": (table["pval"] < 0.05).mean()}


def many_peaks(seeds):
    show(case="effects on 50,000 x 100,000 peaks", **apart(_many_peaks, seeds[0]))


def _write_multiome(path, seed):
    mdata = smo.datasets.simulate(20_000, 20_000, 150_000, n_proteins=0, seed=seed, store_effects=False)
    smo.datasets.simulate_genome(mdata, path.with_suffix(".fa"), seed=seed)
    smo.io.write(mdata, path)


def _multiome(path):
    found = {}
    with timed(found, "read"):
        mdata = smo.io.read(path)
    with timed(found, "fit"):
        smo.fit(mdata, config=QUIET)
    for outcome in ("rna", "atac", "atac:X_lsi"):
        with timed(found, f"effects_{outcome}"):
            effects = smo.spatial_effects(mdata, outcome)
    with timed(found, "states_to_motifs"):
        motifs = smo.tl.regulatory_workflow(mdata, effects, genome=path.with_suffix(".fa")).motifs
    return found | {"peak_gb": memory_gb(), "top_motif": motifs.sort_values("pval")["name"].iloc[0]}


def multiome(seeds):
    path = Path(os.environ["SIMVI_MO_SCRATCH"]) / f"simulated_multiome_{seeds[0]}.h5mu"
    if not path.exists():
        apart(_write_multiome, path, seeds[0])
    show(case="20,000 cells, 20,000 genes, 150,000 peaks", **apart(_multiome, path))


def _features(n_cells, seed):
    mdata, found = smo.datasets.simulate(n_cells, n_patients=4, seed=seed), {}
    import torch  # noqa: F401

    with tempfile.TemporaryDirectory() as folder:
        with timed(found, "fit"):
            model = smo.fit(mdata, library_key="section", config=QUIET)
        with timed(found, "effects"):
            effects = smo.spatial_effects(mdata, "rna")
        steps = {
            "save_and_load": lambda: (model.save(f"{folder}/model"), smo.load(f"{folder}/model")),
            "transform": lambda: model.transform(mdata),
            "predict": lambda: model.predict(mdata, "rna"),
            "niches": lambda: smo.tl.niches(mdata),
            "by_group": lambda: effects.by_group(mdata.obs["cell_type"]),
            "drivers": effects.drivers,
            "counterfactual": lambda: smo.tl.counterfactual(mdata, effects, {"group 1": "group 2"}),
            "describe": lambda: smo.tl.describe(mdata, effects),
            "exposure": lambda: smo.spatial_effects(
                mdata, "rna", exposure=smo.tl.distance_to(mdata, {"cell_type": "macrophage"})
            ),
            "states": lambda: smo.tl.states(mdata, effects),
            "compare": lambda: smo.tl.compare(mdata, effects, sample_key="patient", condition_key="condition"),
            "control": lambda: smo.tl.shuffled_control(mdata, "rna"),
            "report": lambda: smo.report.write(mdata, effects, f"{folder}/report.html"),
            "write": lambda: smo.io.write(mdata, f"{folder}/data.h5mu"),
        }
        for name, step in steps.items():
            with timed(found, name):
                step()
        again = ["apply", f"{folder}/model", f"{folder}/data.h5mu", "-o", f"{folder}/applied", "--quiet"]
        found["apply_command_s"] = command("-m", "simvi_mo", *again)["seconds"]
    return found


def features(seeds):
    show(case="import", seconds=command("-c", "import simvi_mo")["seconds"])
    show(case="--help", seconds=command("-m", "simvi_mo", "--help")["seconds"])
    with tempfile.TemporaryDirectory() as folder:
        show(case="demo", **command("-m", "simvi_mo", "demo", "-o", folder, "--quiet"))
    for n_cells in (1000, 30_000):
        show(case=f"{n_cells:,} cells, three modalities", **apart(_features, n_cells, seeds[0]))


def regulatory(seeds):
    subprocess.run([sys.executable, Path(__file__).with_name("regulatory_speed.py")], check=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        os.environ.setdefault("SIMVI_MO_SCRATCH", scratch)
        run_studies([features, wide, cosmx, scvi, tenfold, from_disk, many_peaks, multiome, regulatory], 1)
