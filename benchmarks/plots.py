"""Time tissue plots, and measure the report's size, on a large simulated multiome.

python benchmarks/plots.py [--cells 500000] [--keep report.html]
"""

import argparse
import io
import json
import tempfile
import time
from pathlib import Path

import matplotlib

import simvi_mo as smo


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cells", type=int, default=500_000)
    parser.add_argument("--keep", type=Path, help="where to keep the report")
    args = parser.parse_args()
    matplotlib.use("agg")

    # Few features and one epoch, as neither changes what is drawn.
    mdata = smo.datasets.simulate(args.cells, 40, 60, n_proteins=20, store_effects=False)
    smo.fit(mdata, labels_key="cell_type", config=smo.Config(epochs=1, progress=False))
    smo.tl.niches(mdata, 8)
    effects = {name: smo.spatial_effects(mdata, name) for name in mdata.mod}
    gene = effects["rna"].table["r2_spatial"].idxmax()

    plots = {
        "niches": lambda: smo.pl.niches(mdata),
        "effect": lambda: smo.pl.effect(mdata, effects["rna"], gene),
        "archetypes": lambda: smo.pl.archetypes(mdata, effects["rna"]),
    }
    for name, plot in plots.items():
        start = time.perf_counter()
        plot().figure.savefig(io.BytesIO(), format="png", dpi=200)
        print(json.dumps({"plot": name, "cells": args.cells, "seconds": round(time.perf_counter() - start, 2)}))
    with tempfile.TemporaryDirectory() as scratch:
        start = time.perf_counter()
        size = smo.report.write(mdata, effects, args.keep or Path(scratch) / "report.html").stat().st_size
        seconds = round(time.perf_counter() - start, 1)
    print(json.dumps({"plot": "report", "cells": args.cells, "seconds": seconds, "mb": round(size / 1e6, 1)}))


if __name__ == "__main__":
    main()
