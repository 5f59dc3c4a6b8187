import errno
import json
import shutil
import signal
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from mudata import MuData

import simvi_mo as smo
from simvi_mo._utils.files import file_stems
from simvi_mo.cli import main, results
from simvi_mo.cli.folder import ResultFolder

BRIEF = ["--epochs", "2", "--niches", "3", "--quiet"]
HOSTILE_KEY = "..=<b>x$"


def call(*arguments):
    return main([str(argument) for argument in arguments])


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir() if file.is_file()}


@pytest.fixture
def refused(capsys):
    def check(*arguments, says, code=2):
        assert call(*arguments, "--quiet") == code
        (line,) = (line for line in capsys.readouterr().err.splitlines() if not line.startswith("["))
        assert line.startswith("simvi-mo: error: ")
        assert says in line

    return check


@pytest.fixture
def no_fitting(monkeypatch):
    monkeypatch.setattr(smo, "fit", lambda *_, **__: pytest.fail("the fit began"), raising=False)


@pytest.fixture
def no_plots(monkeypatch):
    """The report has its own tests, and takes most of a small run's time."""
    monkeypatch.setattr(results, "write_analysis", lambda analysis, path, title: path.write_text(title) and {})


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    adata = smo.datasets.simulate(400, 40, 0, n_proteins=0, n_sections=2, strength=1)["rna"]
    adata.var_names = ["=1+1", *adata.var_names[1:]]
    adata.obs["niche"] = "the user's own"
    path = tmp_path_factory.mktemp("source") / "tissue.h5ad"
    smo.io.write(adata, path)
    return path


@pytest.fixture(scope="module")
def finished(source, tmp_path_factory):
    folder, before = tmp_path_factory.mktemp("finished"), source.read_bytes()
    assert call("run", source, "-o", folder, "--library-key", "section", "--unit", "µm", *BRIEF) == 0
    assert source.read_bytes() == before
    return folder


@pytest.fixture
def earlier(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "earlier")


def test_help_imports_nothing_heavy():
    traced = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "simvi_mo", "run", "--help"], capture_output=True, text=True
    )
    imported = {line.rpartition("|")[2].strip() for line in traced.stderr.splitlines()}
    assert "--library-key" in traced.stdout
    assert "simvi_mo.cli" in imported
    assert not imported & {"numpy", "pandas", "torch", "anndata", "matplotlib"}


def test_the_demo_needs_no_arguments_and_finds_the_planted_motif(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert call("demo") == 0
    folder = tmp_path / "simvi_mo_demo"
    assert pd.read_csv(folder / "motifs.csv").nsmallest(1, "pval")["name"].item() == "CTCF"
    genes = pd.read_csv(folder / "effects_rna.csv").query("call == 'response'")["feature"]
    by_type = pd.read_csv(folder / "effects_rna.calls.csv").query("call == 'response'")
    assert set() < set(by_type["feature"]) <= set(genes)
    assert set(by_type["cell_type"]) <= set(pd.read_csv(folder / "cells.csv").astype(str).stack())
    assert smo.io.read(folder / "simulated.h5mu")["rna"].var.loc[genes, "is_spatial"].mean() > 0.8
    assert len(genes) > 40
    assert "Peaks and motifs" in (folder / "report.html").read_text("utf-8")
    assert "passed the checks" in capsys.readouterr().out


def test_a_run_writes_results_that_agree_with_each_other(finished):
    adata, effects = smo.io.read(finished / "annotated.h5ad"), smo.load_effects(finished / "effects_rna.safetensors")
    table = smo.io.read_table(finished / "effects_rna.csv").set_index("feature")
    np.testing.assert_allclose(table["pval"], smo.spatial_effects(adata).table["pval"][table.index], rtol=1e-4)
    assert table["call"].to_dict() == effects.table["call"].to_dict()
    assert "'=1+1" in (finished / "effects_rna.csv").read_text()

    cells = pd.read_csv(finished / "cells.csv", index_col="barcode")
    assert (adata.obs["niche"] == "the user's own").all()
    assert cells["niche"].astype(str).to_dict() == adata.obs["simvi_mo_niche"].to_dict()
    assert "<image" in (figure := (finished / "report_niches.svg").read_text("utf-8"))
    assert " µm</text>" in figure
    assert {*json.loads((finished / "simvi_mo_files.json").read_text()), "simvi_mo_files.json"} == {*contents(finished)}


def test_an_exposure_is_tested_drawn_and_controlled(source, tmp_path):
    adata = smo.io.read(source)
    adata.obs["dose"] = adata.obsm["true_causes"][:, 2]
    smo.io.write(adata, tmp_path / "in.h5ad")
    options = ["--library-key", "section", "--exposure", "dose", "--shuffled-control", *BRIEF]
    assert call("run", tmp_path / "in.h5ad", "-o", tmp_path / "out", *options) == 0
    rows = smo.io.read_table(tmp_path / "out" / "effects_rna.drivers.csv")
    assert set(rows["driver"]) == {"dose"}
    assert (adata.var["true_cause"][rows["feature"]] == "contact").mean() > 0.7
    assert "at each level of the exposure" in (tmp_path / "out" / "report.html").read_text("utf-8")


@pytest.mark.usefixtures("no_fitting")
@pytest.mark.parametrize(("exposure", "says"), [("dose", "'dose' is not in obs"), ("gene1->gene99", "Spell each")])
def test_a_wrong_exposure_is_refused_before_the_fit(source, tmp_path, refused, exposure, says):
    refused("run", source, "-o", tmp_path, "--exposure", exposure, says=says)


@pytest.mark.usefixtures("no_plots")
def test_layers_tables_and_backed_input_give_the_same_fit(source, finished, tmp_path):
    adata = smo.io.read(source)
    pd.DataFrame(adata.obsm.pop("spatial"), adata.obs_names, ["x", "y"]).to_csv(tmp_path / "xy.csv", sep=";")
    adata.obs.pop("section")[::-1].to_csv(tmp_path / "labels.csv", index_label="barcode")
    adata.layers["raw"], adata.X = adata.X, adata.X.log1p()
    smo.io.write(adata, tmp_path / "moved.h5ad")
    reading = ["--layer", "raw", "--backed", "--coordinates", tmp_path / "xy.csv", "--labels", tmp_path / "labels.csv"]
    assert call("run", tmp_path / "moved.h5ad", "-o", tmp_path / "a", "--library-key", "section", *reading, *BRIEF) == 0
    assert (
        call(
            "apply", finished / "model.safetensors", tmp_path / "moved.h5ad", "-o", tmp_path / "b", *reading, *BRIEF[2:]
        )
        == 0
    )
    expected = smo.io.read(finished / "annotated.h5ad").obsm["X_spatial"]
    for name in "ab":
        found = smo.io.read(tmp_path / name / "annotated.h5ad").obsm["X_spatial"]
        np.testing.assert_allclose(found, expected, atol=1e-3)


@pytest.mark.usefixtures("no_plots")
def test_naming_one_modality_keeps_the_others_and_its_key_stays_in_the_folder(small_tissue, tmp_path, capsys):
    parts = {"rna": small_tissue["rna"], HOSTILE_KEY: small_tissue["protein"], "unknown": small_tissue["atac"]}
    parts = {key: adata[:, : 6 if key == HOSTILE_KEY else None] for key, adata in parts.items()}
    parts["protein"] = small_tissue["protein"][:12, 6:]
    smo.io.write(MuData({key: adata.copy() for key, adata in parts.items()}), tmp_path / "in.h5mu")
    options = ["--modality", f"{HOSTILE_KEY}=protein", "--skip", "unknown", *BRIEF]
    assert call("run", tmp_path / "in.h5mu", "-o", tmp_path / "out", *options) == 0
    written = {file.name for file in (tmp_path / "out").glob("effects_*.safetensors")}
    assert written == {"effects_rna.safetensors", "effects_b_x.safetensors"}
    assert "effects on protein was not possible" in capsys.readouterr().out


@pytest.mark.usefixtures("no_plots")
def test_peaks_are_compared_on_the_layer_that_was_fitted(tmp_path):
    mdata = smo.datasets.simulate(400, 0, 200, n_proteins=0)
    genome = smo.datasets.simulate_genome(mdata, tmp_path / "genome.fa")
    smo.io.write(mdata, tmp_path / "plain.h5mu")
    mdata["atac"].layers["raw"], mdata["atac"].X = mdata["atac"].X, -mdata["atac"].X.log1p()
    smo.io.write(mdata, tmp_path / "layered.h5mu")
    (tmp_path / "one.jaspar").write_text(">M1 one\n9 0 0 9 0 9\n0 9 0 0 0 0\n0 0 9 0 0 0\n0 0 0 0 9 0\n")
    options = ["--genome", genome, "--motifs", tmp_path / "one.jaspar", *BRIEF]
    assert call("run", tmp_path / "plain.h5mu", "-o", tmp_path / "a", *options) == 0
    assert call("run", tmp_path / "layered.h5mu", "-o", tmp_path / "b", "--layer", "atac=raw", *options) == 0
    assert (tmp_path / "a" / "peaks.csv").read_text() == (tmp_path / "b" / "peaks.csv").read_text()


def test_file_stems_differ_on_any_file_system():
    assert list(file_stems(["a/b", "A b", "..", "a_b_2"]).values()) == ["a_b", "A_b_2", "unnamed", "a_b_2_2"]


@pytest.mark.usefixtures("no_plots")
def test_effects_of_a_table_as_a_spreadsheet_saves_it(finished, tmp_path, refused):
    fitted = finished / "annotated.h5ad"
    adata = smo.io.read(fitted)
    table = pd.DataFrame(adata.obsm["true_causes"][:, :2], adata.obs_names, ["=area", "size"]).assign(remark="fine")
    table[:4:-1].to_csv(tmp_path / "own.csv", sep=";", decimal=",", index_label="Barcode", encoding="utf-8-sig")
    command = ["effects", fitted, tmp_path / "own.csv", "-o", tmp_path / "out"]
    refused(*command, says="'remark'")
    refused(*command, "--features", "sise", says="Did you mean 'size'")
    assert call(*command, "--features", "=area", "size") == 0
    found = smo.io.read_table(tmp_path / "out" / "effects_own.csv").set_index("feature")["pval"]
    np.testing.assert_allclose(found, smo.spatial_effects(adata, table.iloc[5:, :2]).table["pval"][found.index], 1e-4)


def test_two_processes_train_and_one_writes(source, tmp_path):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2", "--local-addr", "127.0.0.1"]
    run = ["-m", "simvi_mo", "run", source, "-o", tmp_path, "--library-key", "section", *BRIEF]
    done = subprocess.run([*torchrun, "--standalone", *run], capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("report.html") == 1
    assert np.isfinite(smo.io.read(tmp_path / "annotated.h5ad").obsm["X_spatial"]).all()


def test_a_shared_frame_names_the_option(source, tmp_path, refused):
    refused("run", source, "-o", tmp_path / "out", says="--library-key section")
    assert not (tmp_path / "out").exists()


@pytest.mark.usefixtures("no_fitting")
@pytest.mark.parametrize(
    ("options", "says"),
    [
        (["--covariates", "cell_typ"], "Did you mean 'cell_type'"),
        (["--layer", "counts"], "not in the layers"),
        (["--modality", "rnaa"], "Did you mean 'rna'"),
        (["--gtf", "genes.gtf"], "--genome"),
        (["--genome", "absent.fa"], "chr1"),
        (["--niches", "9999"], "--niches"),
    ],
)
def test_mistakes_are_found_before_the_fit(source, tmp_path, refused, options, says):
    refused("run", source, "-o", tmp_path, *options, says=says)


@pytest.mark.usefixtures("no_fitting")
def test_the_wrong_genome_is_found_before_the_fit(small_tissue, tmp_path, refused):
    smo.io.write(small_tissue, tmp_path / "in.h5mu")
    (tmp_path / "short.fa").write_text(">chr1\nACGT\n")
    refused("run", tmp_path / "in.h5mu", "-o", tmp_path / "out", "--genome", tmp_path / "short.fa", says="build")


def test_a_wrong_option_is_one_line(capsys):
    with pytest.raises(SystemExit, match="2"):
        call("demo", "--epochs", "0")
    assert len(capsys.readouterr().err.splitlines()) == 1


@pytest.mark.usefixtures("no_fitting")
def test_results_and_inputs_are_not_replaced(source, earlier, tmp_path, refused):
    before = contents(earlier)
    (tmp_path / "link.h5ad").symlink_to(earlier / "annotated.h5ad")
    refused("run", source, "-o", earlier, says="--overwrite")
    refused("run", source, "-o", source, says="Cannot write in")
    for command in (
        ["run", tmp_path / "link.h5ad"],
        ["run", earlier],
        ["run", source, "--labels", earlier / "cells.csv"],
        ["apply", earlier / "model.safetensors", source],
    ):
        refused(*command, "-o", earlier, "--overwrite", says="could replace the input")
    assert contents(earlier) == before


def test_overwriting_replaces_the_last_run_and_nothing_else(earlier):
    own = {"notes.txt": b"mine", "effects_annotated_by_me.csv": b"mine"}
    new = dict.fromkeys(["annotated.h5mu", "model.safetensors", "report.html"], b"new")
    for name, text in own.items():
        (earlier / name).write_bytes(text)
    with ResultFolder(earlier, [], new, overwrite=True).writing() as staged:
        for name, text in new.items():
            (staged / name).write_bytes(text)
    found = contents(earlier)
    assert json.loads(found.pop("simvi_mo_files.json")) == list(new)
    assert found == own | new


@pytest.mark.usefixtures("no_fitting")
@pytest.mark.parametrize("name", ["annotated.h5ad", "cells.csv", "report.html", "model.safetensors"])
def test_overwriting_spares_a_file_that_no_run_wrote(source, tmp_path, refused, name):
    (tmp_path / name).write_text("mine")
    for options in ([], ["--overwrite"]):
        refused("run", source, "-o", tmp_path, *options, says="not written by an earlier run")
    assert contents(tmp_path) == {name: b"mine"}


def test_a_clash_that_shows_only_at_the_end_keeps_both(tmp_path):
    (tmp_path / "effects_rna.csv").write_text("mine")
    with (
        pytest.raises(smo.InputError, match="so these are in"),
        ResultFolder(tmp_path, [], [], overwrite=True).writing() as staged,
    ):
        (staged / "effects_rna.csv").write_text("ours")
    assert sorted(file.read_text() for file in tmp_path.rglob("*.csv")) == ["mine", "ours"]


def test_other_commands_do_not_overwrite_a_run(source, finished, earlier, refused):
    before = contents(earlier)
    refused(
        "effects",
        finished / "annotated.h5ad",
        finished / "cells.csv",
        "-o",
        earlier,
        "--overwrite",
        says="another command",
    )
    refused("apply", finished / "model.safetensors", source, "-o", earlier, "--overwrite", says="model.safetensors")
    assert contents(earlier) == before


def test_results_that_appear_during_a_run_are_kept_and_so_are_its_own(tmp_path):
    folder = ResultFolder(tmp_path, [], [], overwrite=False)
    (tmp_path / "report.html").write_text("theirs")
    with pytest.raises(smo.InputError, match="meanwhile"), folder.writing() as staged:
        (staged / "report.html").write_text("ours")
    assert sorted(file.read_text() for file in tmp_path.rglob("report.html")) == ["ours", "theirs"]


@pytest.mark.parametrize(("error", "code"), [(OSError(errno.ENOSPC, "No space left"), 1), (KeyboardInterrupt(), 130)])
def test_a_failure_at_the_last_file_leaves_earlier_results_whole(source, earlier, monkeypatch, capsys, error, code):
    def fail(*_):
        raise error

    before = contents(earlier)
    monkeypatch.setattr(results, "write_analysis", fail)
    assert call("run", source, "-o", earlier, "--one-tissue", "--overwrite", *BRIEF) == code
    assert capsys.readouterr().err.splitlines()[-1].startswith("simvi-mo: ")
    assert contents(earlier) == before
    assert not list(earlier.glob(".partial*"))


@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGKILL")
def test_a_kill_while_writing_leaves_earlier_results_whole(earlier):
    before = contents(earlier)
    script = (
        "import pathlib, signal, sys; from simvi_mo.cli.folder import ResultFolder\n"
        "writes = ['model.safetensors', 'annotated.h5ad']\n"
        "with ResultFolder(pathlib.Path(sys.argv[1]), [], writes, overwrite=True).writing() as staged:\n"
        "    (staged / 'report.html').write_text('half'); signal.raise_signal(signal.SIGKILL)"
    )
    assert subprocess.run([sys.executable, "-c", script, earlier]).returncode == -signal.SIGKILL
    assert contents(earlier) == before


def test_plugins_are_listed_and_created(tmp_path, capsys, refused):
    assert call("plugins") == 0
    assert ["rna", "simvi-mo", smo.__version__, "ok"] in map(str.split, capsys.readouterr().out.splitlines())
    assert call("new-plugin", "lipid", "-o", tmp_path) == 0
    assert (tmp_path / "simvi-mo-lipid" / "pyproject.toml").is_file()
    refused("new-plugin", "lipid", "-o", tmp_path, says="already exists")
