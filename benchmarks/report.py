"""The report's size, and the seconds to write, open and search it: python benchmarks/report.py [CASE ...].

It needs Chromium. The fitted data, their effects and the reports are kept in the folder SIMVI_MO_SCRATCH.
"""

import json
import shutil

import matplotlib
import numpy as np
from common import QUIET, folder, real, run_studies, show
from playwright.sync_api import sync_playwright
from ratios import shape_file
from speed import timed, tissue_file

import simvi_mo as smo


def analysed(name, make):
    """Give the fitted data and their effects, which are computed only once."""
    kept = folder("SIMVI_MO_SCRATCH") / f"report_{name}"
    if not (annotated := next(kept.glob("annotated.*"), None)):
        data = make()
        smo.fit(data, labels_key="cell_type" if "cell_type" in data.obs else None, config=QUIET)
        smo.tl.niches(data, 8)
        for key in getattr(data, "mod", ["rna"]):
            smo.spatial_effects(data, key).save(kept / f"{key}.safetensors")
        smo.io.write(data, annotated := kept / f"annotated.{'h5mu' if hasattr(data, 'mod') else 'h5ad'}")
    return smo.io.read(annotated), {path.stem: smo.load_effects(path) for path in kept.glob("*.safetensors")}, kept


def measure(name, make):
    matplotlib.use("agg")
    (data, effects, kept), found = analysed(name, make), {}
    with timed(found, "write"):
        path = smo.report.write(data, effects, kept / "report.html")
    weakest = max((each.table for each in effects.values()), key=len)["pval"].idxmax()
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        with timed(found, "open"):
            page.goto(path.as_uri())
            page.wait_for_selector("body[data-ready]")
        with timed(found, "search"):
            page.fill("input[type=search]", weakest)
            page.locator("#feature > h3").filter(has_text=weakest).wait_for()
        contents = json.loads(page.locator("#contents").text_content())
    counts = {
        "features": sum(len(each.features) for each in effects.values()),
        "mapped": sum(len(outcome["maps"]) for outcome in contents["outcomes"]),
        "tables_cut": sum("Only the first" in table["whole"] for table in contents["tables"]),
    }
    show(case=name, cells=data.n_obs, **counts, mb=path.stat().st_size / 1e6, **found)


def xenium(seeds):
    measure("xenium", lambda: real("xenium_breast"))


def many_cells(seeds):
    measure("many_cells", lambda: smo.io.read(tissue_file(cells=500_000, genes=300, seed=seeds[0])))


def many_peaks(seeds):
    def strip():
        data = smo.io.read(shape_file("multiome", seeds[0]))
        return data[np.argsort(data.obsm["spatial"][:, 0])[:5000]].copy()

    measure("many_peaks", strip)


if __name__ == "__main__":
    run_studies([xenium, many_cells, many_peaks], 1)
