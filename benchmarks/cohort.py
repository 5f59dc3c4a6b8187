"""Whole cohorts, from the sheet to the report: python benchmarks/cohort.py [STUDY ...].

Simulated inputs are kept in the folder SIMVI_MO_SCRATCH, and need 8 GB. The results of `millions` need 13 GB more.
"""

import tempfile
from pathlib import Path
from unittest.mock import patch

import anndata as ad
import numpy as np
import pandas as pd
from common import QUIET, command, folder, real, run_studies, show, yardstick
from speed import timed

import simvi_mo as smo
from simvi_mo.cli import main
from simvi_mo.cli.cohort.plan import MAX_CELLS

GENES = [f"gene{number}" for number in range(300)]


def section(seed, number, n_cells):
    """All sections of a seed have the same types and responses."""
    module = yardstick("tissue")
    cells = module.place_cells(np.random.default_rng([seed, number]), n_cells)
    rng = np.random.default_rng(seed)
    rng_of_section = np.random.default_rng([seed, number, 1])

    class SharedGenes:
        def __getattr__(self, name):
            return getattr(rng_of_section if name in ("lognormal", "gamma", "poisson") else rng, name)

    adata = module.assay(SharedGenes(), cells, GENES, [0, 1, 2], 400, 0.4)
    del adata.obsm["true_effect"]
    return adata


def sheet_of(n_sections, n_cells, seed):
    where = folder("SIMVI_MO_SCRATCH") / f"cohort_{n_cells}_{seed}"
    names = [f"section{number + 1}" for number in range(n_sections)]
    for number, name in enumerate(names):
        if not (where / f"{name}.h5ad").exists():
            smo.io.write(section(seed, number, n_cells), where / f"{name}.h5ad")
    sheet = where / f"first_{n_sections}.csv"
    pd.DataFrame({"sample": names, "path": [f"{name}.h5ad" for name in names]}).to_csv(sheet, index=False)
    return sheet


def _timed_run(sheet, *options):
    with tempfile.TemporaryDirectory(dir=sheet.parent) as results:
        found = command("-m", "simvi_mo", "run", "--samples", sheet, "-o", results, *options)
        table = pd.read_csv(f"{results}/effects_rna.csv", index_col=0).loc[GENES]
    truth, called = (
        smo.io.read(sheet.parent / "section1.h5ad", backed=True).var["is_spatial"],
        table["call"] == "response",
    )
    return found | {"power": called[truth].mean(), "false_calls": called[~truth].sum()}


def tenth(seeds):
    show(case="2 x 250,000 cells", **_timed_run(sheet_of(2, 250_000, seeds[0])))


def millions(seeds):
    show(case="20 x 250,000 cells", **_timed_run(sheet_of(20, 250_000, seeds[0])))


def large_sections(seeds):
    show(case="2 x 500,000 cells", **_timed_run(sheet_of(2, 500_000, seeds[0])))


def many_sections(seeds):
    sheet, found = sheet_of(200, 2500, seeds[0]), {}
    show(case="200 x 2,500 cells", **_timed_run(sheet))
    with timed(found, "read_samples"):
        data = smo.io.read_samples(sheet)
    with timed(found, "fit"):
        smo.fit(data, config=QUIET)
    with timed(found, "effects"):
        called = smo.spatial_effects(data).table["call"] == "response"
    truth = data.var["is_spatial"]
    show(case="the same, joined in Python", **found, power=called[truth].mean(), false_calls=called[~truth].sum())


def real_sections(seeds):
    """Copies of the Xenium section side by side, whose 19 types and spill-over need more memory than simulations."""
    one, path = real("xenium_breast"), folder("SIMVI_MO_SCRATCH") / "xenium" / "copies.h5ad"
    copies = ad.concat([one] * 15, index_unique=".")
    shifts = np.array([divmod(number, 4) for number in range(15)]) * np.ptp(one.obsm["spatial"], axis=0)
    copies.obsm["spatial"] = copies.obsm["spatial"] + np.repeat(shifts, one.n_obs, axis=0)
    smo.io.write(copies, path)
    path.with_suffix(".csv").write_text("sample,path\ncopies,copies.h5ad\n")
    with tempfile.TemporaryDirectory(dir=path.parent) as results:
        options = ["--samples", path.with_suffix(".csv"), "-o", results, "--labels-key", "cell_type"]
        show(case=f"{copies.n_obs:,} cells of Xenium", **command("-m", "simvi_mo", "run", *options))


def _calls_in_bundles(samples, max_cells, scratch):
    """Give the responses by type of the joined samples, and of the command with bundles of at most so many cells."""
    for name, adata in samples.items():
        smo.io.write(adata, scratch / f"{name}.h5ad")
    pd.DataFrame({"sample": list(samples), "path": [f"{name}.h5ad" for name in samples]}).to_csv(scratch / "sheet.csv")
    joined = ad.concat(samples, label="sample", index_unique="_")
    smo.fit(joined, library_key="sample", labels_key="cell_type", config=QUIET)
    with (
        patch("simvi_mo.cli.cohort.plan.MAX_CELLS", max_cells),
        patch("simvi_mo.cli.results.write_analysis", return_value={}),
    ):
        options = ["-o", f"{scratch}/out", "--labels-key", "cell_type", "--niches", "2", "--quiet"]
        assert main(["run", "--samples", f"{scratch}/sheet.csv", *options]) == 0
    tables = (
        smo.spatial_effects(joined).by_type,
        pd.read_csv(scratch / "out/effects_rna.calls.csv", dtype={"cell_type": str}),
    )
    return [table.set_index(["feature", "cell_type"]) for table in tables]


def agreement(seeds):
    """First with bundles far smaller than the real bound, which is the harder case."""
    xenium = real("xenium_breast")
    quarter = pd.qcut(xenium.obsm["spatial"][:, 0], 4, labels=False)
    cases = {
        "Xenium in four strips": ({f"strip{at}": xenium[quarter == at].copy() for at in range(4)}, 4500),
        "8 x 6,000 simulated cells": ({f"section{at}": section(seeds[0], at, 6000) for at in range(8)}, 12_000),
        "200 x 2,500 simulated cells": ({f"section{at}": section(seeds[0], at, 2500) for at in range(200)}, MAX_CELLS),
    }
    for case, (samples, max_cells) in cases.items():
        with tempfile.TemporaryDirectory() as scratch:
            joined, bundled = _calls_in_bundles(samples, max_cells, Path(scratch))
        first, second = (table.index[table["call"] == "response"] for table in (joined, bundled))
        clear, both = first[joined.loc[first, "qval"] < 1e-4], first.intersection(second)
        same_driver = (joined.loc[both, "driver"] == bundled.loc[both, "driver"]).mean()
        counts = {"joined": len(first), "bundled": len(second), "both": len(both)}
        show(case=case, **counts, clear_ones_kept=clear.isin(second).mean(), same_driver=same_driver)


if __name__ == "__main__":
    run_studies([agreement, tenth, millions, large_sections, real_sections, many_sections], 1)
