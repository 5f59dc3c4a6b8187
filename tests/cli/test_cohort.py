import os
import shutil
import threading
import time

import anndata as ad
import numpy as np
import pandas as pd
import pytest

import simvi_mo as smo
from simvi_mo.cli import main, results
from simvi_mo.cli.cohort import command, plan, reading
from simvi_mo.cli.parser import build_parser
from simvi_mo.io.samples import read_sheet

BRIEF = ["--epochs", "2", "--niches", "3", "--quiet"]
TABLES = ["effects_rna.csv", "effects_rna.calls.csv", "effects_rna.drivers.csv", "effects_rna.compare.csv"]
UNFINISHED = "simvi_mo_unfinished"


def run(sheet, folder, *options):
    return main(["run", "--samples", str(sheet), "-o", str(folder), *BRIEF, *options])


def assert_same_tables(folder, other):
    for name in TABLES:
        first, second = (pd.read_csv(each / name) for each in (folder, other))
        keys = [key for key in ("feature", "cell_type", "driver") if key in first]
        first, second = (table.sort_values(keys, ignore_index=True) for table in (first, second))
        pd.testing.assert_frame_equal(first, second, rtol=1e-2, atol=1e-3)


@pytest.fixture(scope="module")
def sections():
    whole = smo.datasets.simulate(2400, 40, 0, n_proteins=0, n_patients=4, strength=1, store_effects=False)["rna"]
    return {name: whole[whole.obs["section"] == name].copy() for name in whole.obs["section"].unique()}


@pytest.fixture(scope="module")
def sheet(sections, tmp_path_factory):
    folder, rows = tmp_path_factory.mktemp("study"), []
    for name, adata in sections.items():
        rows.append([name, f"{name}.h5ad", *adata.obs[["patient", "condition"]].iloc[0]])
        bare = ad.AnnData(adata.X, adata.obs[["cell_type"]], adata.var[[]], obsm={"spatial": adata.obsm["spatial"]})
        smo.io.write(bare, folder / f"{name}.h5ad")
    pd.DataFrame(rows, columns=["sample", "path", "patient", "condition"]).to_csv(folder / "samples.csv", index=False)
    return folder / "samples.csv"


@pytest.fixture
def no_plots(monkeypatch):
    monkeypatch.setattr(results, "write_analysis", lambda analysis, path, title: path.write_text(title) and {})


@pytest.fixture
def two_bundles(monkeypatch):
    monkeypatch.setattr(plan, "MAX_CELLS", 1300)


@pytest.fixture(scope="module")
def bundled(sheet, tmp_path_factory):
    folder = tmp_path_factory.mktemp("bundled")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(plan, "MAX_CELLS", 1300)
        assert run(sheet, folder) == 0
    return folder


def test_a_small_cohort_gives_the_results_of_its_samples_joined_by_hand(sections, sheet, tmp_path, no_plots):
    assert run(sheet, tmp_path) == 0
    joined = ad.concat(sections, label="sample", index_unique="_")
    smo.fit(joined, library_key="sample", config={"epochs": 2, "progress": False})
    effects = smo.spatial_effects(joined)
    compared = smo.tl.compare(joined, effects, sample_key="patient", condition_key="condition")
    assert (effects.table["call"] == "response").sum() >= 4
    for name, expected in (("effects_rna.csv", effects.table), ("effects_rna.compare.csv", compared)):
        table = pd.read_csv(tmp_path / name, index_col=0).loc[expected.index]
        assert list(table["call"]) == list(expected["call"])
        np.testing.assert_allclose(np.log(table["pval"]), np.log(expected["pval"]), rtol=0.01, atol=0.01)
    assert {"annotated.h5ad", "cells.csv", "model.safetensors"} <= set(os.listdir(tmp_path))


def test_bundles_add_up_to_the_calls_of_all_cells_and_name_their_types_alike(sections, bundled):
    table = pd.read_csv(bundled / "effects_rna.csv", index_col=0)
    truth = next(iter(sections.values())).var["is_spatial"]
    assert ((table["call"] == "response")[truth.index] != truth).sum() <= 2
    calls = pd.read_csv(bundled / "effects_rna.calls.csv")
    assert calls.groupby("feature")["n_cells"].sum().max() > 2300
    assert list(pd.read_csv(bundled / "bundles.csv")["bundle"]) == [1, 1, 2, 2]

    types = []
    for number in ("001", "002"):
        data = smo.io.read(bundled / f"annotated.{number}.h5ad")
        saved = smo.load_effects(bundled / f"effects_rna.{number}.safetensors").cell_types
        types.append(pd.crosstab(data.obs["cell_type"], saved).idxmax(axis=1).astype(str))
    assert (types[0] == types[1]).all()
    assert smo.spatial_effects(data).cell_types.astype(str).equals(saved.astype(str))
    assert "2,400 cells in 4 sections" in (bundled / "report.html").read_text("utf-8")
    assert not (bundled / UNFINISHED).exists()


def test_a_stopped_run_resumes_with_the_bundles_that_remain(
    sheet, bundled, tmp_path, monkeypatch, capsys, two_bundles, no_plots
):
    begun, analyse = [], command.analyse

    def stopping_once(args, unfinished, bundle):
        begun.append(bundle.number)
        if len(begun) == 2:
            raise KeyboardInterrupt
        analyse(args, unfinished, bundle)

    monkeypatch.setattr(command, "analyse", stopping_once)
    assert run(sheet, tmp_path) == 130
    assert os.listdir(tmp_path) == [UNFINISHED]
    monkeypatch.setattr(smo, "fit", lambda *_, **__: pytest.fail("the fit began again"), raising=False)
    assert run(sheet, tmp_path, "--seed", "1") == 2
    assert "holds a stopped run" in capsys.readouterr().err
    assert run(sheet, tmp_path) == 0
    assert len(begun) == 3
    assert begun[0] != begun[1] == begun[2]
    assert_same_tables(tmp_path, bundled)
    assert sorted(os.listdir(tmp_path)) == sorted(name for name in os.listdir(bundled) if not name.endswith(".svg"))


def test_a_cluster_gives_the_same_tables_though_a_worker_is_killed(sheet, bundled, tmp_path, two_bundles, no_plots):
    distributed = pytest.importorskip("distributed")
    killed = []

    def kill_a_worker_within_a_bundle():
        while not any((tmp_path / UNFINISHED).glob(".partial-*/*")):
            time.sleep(0.02)
        address = next(address for address, tasks in client.processing().items() if tasks)
        os.kill(pids[address], 9)
        killed.append(address)

    options = {"n_workers": 2, "threads_per_worker": 1, "dashboard_address": None, "silence_logs": 60}
    with distributed.LocalCluster(**options) as cluster, distributed.Client(cluster, set_as_default=False) as client:
        pids = client.run(os.getpid)
        threading.Thread(target=kill_a_worker_within_a_bundle, daemon=True).start()
        assert run(sheet, tmp_path, "--scheduler", cluster.scheduler_address) == 0
    assert killed
    assert_same_tables(tmp_path, bundled)


def test_all_rows_are_checked_before_anything_is_fitted_or_written(sheet, tmp_path, monkeypatch, capsys):
    study = shutil.copytree(sheet.parent, tmp_path / "study")
    names = pd.read_csv(sheet)["path"]
    logged, unplaced, unlabelled = (smo.io.read(study / name) for name in names[1:])
    logged.X = logged.X.log1p()
    del unplaced.obsm["spatial"], unlabelled.obs["cell_type"]
    for name, adata in zip(names[1:], (logged, unplaced, unlabelled), strict=True):
        smo.io.write(adata, study / name)
    monkeypatch.setattr(smo, "fit", lambda *_, **__: pytest.fail("the fit began"), raising=False)
    assert run(study / "samples.csv", tmp_path / "out", "--labels-key", "cell_type") == 2
    faults = capsys.readouterr().err.split("Line ")[1:]
    assert [fault[0] for fault in faults] == ["3", "4", "5"]
    assert all(
        word in fault for word, fault in zip(["raw counts", "coordinates_path", "labels_path"], faults, strict=True)
    )
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("options", "says"),
    [
        (["--patient-key", "donor"], "'donor' is not in the columns of the sheet"),
        (["--condition-key", "patient"], "(--conditions)"),
        (["--labels", "types.csv"], "labels_path"),
        (["--scheduler", "nonsense://"], "No Dask scheduler answers"),
    ],
)
def test_options_that_cannot_work_are_refused_at_once(options, says, sheet, tmp_path, capsys):
    assert run(sheet, tmp_path, *options) == 2
    assert says in capsys.readouterr().err


def test_the_fit_gets_compact_patches_from_all_over_a_section(tmp_path):
    xy = np.random.default_rng(0).uniform(0, 256, (65_536, 2))
    smo.io.write(ad.AnnData(np.ones((len(xy), 1), "f"), obsm={"spatial": xy}), tmp_path / "a.h5ad")
    (tmp_path / "samples.csv").write_text("sample,path\na,a.h5ad\n")
    args = build_parser().parse_args(["run", "--samples", "samples.csv", "-o", "out"])
    drawn = reading.patches(args, (read_sheet(tmp_path / "samples.csv")[0], 8192)).obsm["spatial"]
    assert len(drawn) == 8192
    assert np.histogram2d(*drawn.T, 2, [[0, 256]] * 2)[0].min() > 1500
    # As dense as the tissue, where they lie at all.
    assert np.median(pd.DataFrame(drawn // 8).value_counts()) > 40
