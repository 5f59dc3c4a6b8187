"""What the studies share: the yardstick, the real data, and printing.

SIMVI_MO_YARDSTICK and SIMVI_MO_DATA name their folders. SIMVI_MO_PEER names the Python that has simvi 0.1.2.
"""

import argparse
import importlib
import json
import logging
import os
import re
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

import anndata as ad
import mudata
import numpy as np
import pandas as pd

warnings.simplefilter("ignore", FutureWarning)
logging.getLogger("simvi_mo").setLevel(logging.ERROR)
QUIET = {"progress": False}


def folder(variable):
    if variable not in os.environ:
        sys.exit(f"Set {variable}; see benchmarks/common.py.")
    return Path(os.environ[variable])


def yardstick(module):
    sys.path.append(str(folder("SIMVI_MO_YARDSTICK")))
    return importlib.import_module(module)


def tissue(**options):
    """Give the yardstick's tissue, as an AnnData if it has RNA alone."""
    modalities = yardstick("tissue").tissue(**options)
    return modalities["rna"] if len(modalities) == 1 else join(modalities, modalities["rna"])


def join(modalities, whole):
    """Make a MuData with the cells, labels and coordinates of `whole`."""
    mdata = mudata.MuData(modalities)[whole.obs_names].copy()
    mdata.obs, mdata.obsm["spatial"] = whole.obs.copy(), whole.obsm["spatial"]
    return mdata


def real(name):
    adata = ad.read_h5ad(folder("SIMVI_MO_DATA") / f"{name}.h5ad")
    return adata[~adata.obs["duplicate"].astype(bool)].copy() if "duplicate" in adata.obs else adata


def p22():
    """Give the mouse brain's RNA and LSI components, with its authors' clusters, and the plugins that read them."""
    mdata = mudata.read_h5mu(folder("SIMVI_MO_DATA") / "p22_atac.h5mu")
    return mdata, dict.fromkeys(mdata.mod, "continuous")


def library_key(data):
    return "section" if "section" in data.obs else None


def run_peer(adata, *options):
    """Run simvi 0.1.2, and give its timings and its arrays."""
    with tempfile.TemporaryDirectory() as scratch:
        adata.write_h5ad(f"{scratch}/in.h5ad")
        command = [folder("SIMVI_MO_PEER"), folder("SIMVI_MO_YARDSTICK") / "peer_simvi.py", "in.h5ad", "out.npz"]
        printed = subprocess.run(
            [*command, *map(str, options)], cwd=scratch, check=True, capture_output=True, text=True
        )
        return json.loads(printed.stdout.splitlines()[-1]), dict(np.load(f"{scratch}/out.npz"))


def command(*arguments):
    """Give the seconds and peak memory of one command."""
    start = time.perf_counter()
    child = subprocess.Popen([sys.executable, *map(str, arguments)], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(child.pid, 0)
    assert status == 0, arguments
    return {"seconds": time.perf_counter() - start, "peak_gb": usage.ru_maxrss / 2**20}


def memory_gb(field="VmHWM"):
    """Give this process's peak memory, or with VmRSS its current memory."""
    return int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0]) / 2**20


def show(**values):
    plain = {name: value.item() if isinstance(value, np.generic) else value for name, value in values.items()}
    print(json.dumps({k: round(v, 4) if isinstance(v, float) else v for k, v in plain.items()}), flush=True)


def show_means(runs, **labels):
    """Print the mean of each score over `runs`, which are dicts."""
    show(**labels, runs=len(runs), **pd.DataFrame(runs).astype(float).mean())


def run_studies(studies, default_seeds):
    """Run the studies named on the command line, or all. Each takes a range of seeds."""
    parser = argparse.ArgumentParser(description=sys.modules["__main__"].__doc__)
    parser.add_argument("studies", nargs="*", metavar="STUDY", help=", ".join(study.__name__ for study in studies))
    parser.add_argument("--seeds", type=int, default=default_seeds)
    parser.add_argument("--first-seed", type=int, default=0)
    args = parser.parse_args()
    by_name = {study.__name__: study for study in studies}
    for name in args.studies or by_name:
        by_name[name](range(args.first_seed, args.first_seed + args.seeds))
