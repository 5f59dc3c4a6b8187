"""What the report says: its verdict, findings and methods."""

from copy import deepcopy
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import simvi_mo as smo
from simvi_mo.cli.parser import build_parser
from simvi_mo.diagnostics import doubts_about
from simvi_mo.report.analysis import Analysis
from simvi_mo.report.findings import findings_of
from simvi_mo.report.methods import paragraph
from simvi_mo.report.outcome import outcome_blocks
from simvi_mo.report.verdict import judge


@pytest.fixture(scope="module")
def adata():
    adata = smo.datasets.simulate(800, 40, 0, n_proteins=0, n_sections=2, strength=1)["rna"]
    smo.fit(adata, library_key="section", labels_key="cell_type", config=smo.Config(epochs=10, progress=False))
    smo.tl.niches(adata, 3)
    return adata


@pytest.fixture(scope="module")
def fx(adata):
    return smo.spatial_effects(adata)


def test_a_sound_fit_passes_and_an_unfinished_one_does_not(adata, fx):
    assert judge(Analysis(adata, {"rna": fx})).headline == "The fit and its effects passed the checks"
    analysis = Analysis(adata, {})
    analysis.diagnostics.late_gain = 1
    verdict = judge(analysis)
    assert verdict.headline == "Read these results with care"
    assert "smo.Config(epochs=30)" in verdict.doubts[0].remedy
    analysis.from_command = True
    assert "simvi-mo run with --epochs 30" in judge(analysis).doubts[0].remedy


def test_each_failed_check_says_what_holds_and_gives_a_call_that_exists(small_model, monkeypatch):
    failed = {"late_gain": 1, "surroundings_z": 0, "n_directions": 0, "leak": 0.5, "batch_mixing": 0.1}
    diagnostics, calls = replace(small_model.diagnostics(), **failed), []
    monkeypatch.setattr(smo, "fit", lambda data, **options: calls.extend(options), raising=False)
    for doubt in doubts_about(diagnostics, epochs=9):
        assert "hold" in doubt.trusted
        eval(f"smo.fit(None, {doubt.remedy.rpartition(' with ')[2].rstrip('.')})", {"smo": smo})
    assert calls == ["config", "library_key", "config", "labels_key"]
    for doubt in doubts_about(diagnostics, command=True, epochs=9):
        option, value = doubt.remedy.rstrip(".").split()[-2:]
        args = build_parser().parse_args(["run", "in.h5ad", "-o", "out", option, value])
        assert str(getattr(args, option[2:].replace("-", "_"))) == value


def test_a_finding_gives_the_type_driver_direction_and_size(adata):
    rng, near = np.random.default_rng(0), smo.tl.neighbour_mean(adata, {"cell_type": "macrophage"})
    planted = -8 * near * (adata.obs["cell_type"] == "epithelial") + rng.normal(0, 0.3, adata.n_obs)
    effects = smo.spatial_effects(adata, pd.DataFrame({"score": planted, "noise": rng.normal(size=adata.n_obs)}))
    row = effects.drivers("score").query("cell_type == 'epithelial' and driver == 'macrophage'").iloc[0]
    line = findings_of(Analysis(adata, {"mine": effects}))["mine"].lines[0]
    size = f"{-row['effect']:.1f} ({-row['upper']:.1f} to {-row['lower']:.1f})"
    assert line.startswith(f"In epithelial, score falls by {size} as the share of macrophage goes from 0% to ")


def test_the_methods_are_those_that_ran(adata, fx):
    plain = paragraph(Analysis(adata, {"rna": fx}))
    for said in ("800 cells", "closed-form", "rna (ln(1 + normalised counts))", "types in 'cell_type'", "Cauchy"):
        assert said in plain
    assert not any(unsaid in plain for unsaid in ("niches", "spill-over", "control", "spots", "region"))

    spots = adata.copy()
    spots.obsm["spatial"], spots.obs["dose"] = np.column_stack(np.divmod(np.arange(800.0), 20)), np.arange(800.0) % 7
    effects = smo.spatial_effects(spots, exposure="dose", covariates="region", features=[0])
    other = paragraph(Analysis(spots, {"rna": effects}, niche_key="niche"))
    for said in ("800 spots", "3 niches by a Gaussian mixture", "depth and 'region'", "regressed on dose"):
        assert said in other
    assert "Cauchy" not in other
    assert "those of the column 'region'" in paragraph(Analysis(adata, {}, niche_key="region"))


def test_each_fault_of_the_effects_raises_a_doubt(adata, fx):
    spilt, flagged, valid, invalid = (deepcopy(fx) for _ in range(4))
    spilt.table["call"] = fx.table["call"].replace("response", "spill-over")
    flagged._positivity.flagged[::2] = True
    valid.table["pval"] = np.linspace(0.01, 1, len(fx.features))
    invalid.table["pval"] = valid.table["pval"] ** 4
    assert not judge(Analysis(adata, {"rna": fx}, {"rna": valid})).doubts
    for analysis, says in [
        (Analysis(adata, {"rna": spilt}), "spill-over"),
        (Analysis(adata, {"rna": flagged}), "cannot be told from identity"),
        (Analysis(adata, {"rna": fx}, {"rna": invalid}), "too small"),
    ]:
        (doubt,) = judge(analysis).doubts
        assert says in str(doubt)
        assert doubt.trusted
        assert doubt.remedy


def test_outcomes_that_cannot_be_tested_are_reported_as_such(adata):
    analysis = Analysis(adata, {"flat": smo.spatial_effects(adata, np.ones((adata.n_obs, 2)))})
    remark, table, _ = outcome_blocks(analysis, "flat", None)
    assert "no effect is drawn" in remark
    assert table.frame.columns[-1] == "note"
    assert judge(analysis).doubts


def test_bad_arguments_leave_the_file_alone(adata, fx, small_fitted, tmp_path):
    (tmp_path / "data.h5ad").write_text("precious")
    with pytest.raises(smo.InputError, match="HTML"):
        smo.report.write(adata, fx, tmp_path / "data.h5ad")
    with pytest.raises(smo.InputError, match="spatial_effects"):
        smo.report.write(adata, fx.table, tmp_path / "report.html")
    with pytest.raises(smo.InputError, match="other cells"):
        smo.report.write(small_fitted, fx, tmp_path / "report.html")
    with pytest.raises(smo.InputError, match="compare returns"):
        smo.report.write(adata, fx, tmp_path / "report.html", comparison=fx.table)
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [("data.h5ad", "precious")]
