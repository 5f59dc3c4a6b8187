"""A remedy is followed as it is spelt in the error, in Python and on the command line."""

import re
import shlex

import numpy as np
import pytest
from anndata import AnnData

import simvi_mo as smo
from simvi_mo.cli import commands, main, results

QUICK = smo.Config(epochs=1, progress=False)


def rna(**options):
    made = smo.datasets.simulate(400, 40, 0, n_proteins=0, **options)["rna"]
    return AnnData(made.X, made.obs[["cell_type"]], made.var[[]], obsm={"spatial": made.obsm["spatial"]})


def logs(data=None):
    data = rna() if data is None else data
    adata = data if isinstance(data, AnnData) else data["rna"]
    adata.X = adata.X.log1p()
    return data


def logs_beside(where):
    adata = rna()
    if where == "raw":
        adata.raw = adata.copy()
        return logs(adata[:, :10].copy())
    adata.layers[where] = adata.X.copy()
    return logs(adata)


def multiome(key="rna"):
    mdata = smo.datasets.simulate(400, 40, 0, n_proteins=12)
    return type(mdata)({key: mdata["rna"], "protein": mdata["protein"]})


def with_values(make):
    adata = rna()
    adata.X = make(np.random.default_rng(0), adata.shape)
    return adata


def stacked(tagged):
    adata = rna(n_sections=2)
    sections = np.repeat(["a", "b"], 200)
    adata.obs_names = [f"c{cell % 200}-{name}" if tagged else f"c{cell}" for cell, name in enumerate(sections)]
    if not tagged:
        adata.obs["Sample ID"] = sections
    return adata


def short_genes():
    adata = rna()
    adata.var = adata.var.assign(chrom="I", start=100, end=900)
    return adata


FAULTY = {
    "logarithms": logs,
    "logarithms beside a layer": lambda: logs_beside("raw counts"),
    "logarithms beside raw": lambda: logs_beside("raw"),
    "logarithms in one modality": lambda: logs(multiome()),
    "an unknown key": lambda: multiome("genes"),
    "intensities": lambda: with_values(lambda rng, shape: rng.lognormal(0, 1, shape)),
    "genes as short as peaks": short_genes,
    "a column of sections": lambda: stacked(False),
    "suffixes of sections": lambda: stacked(True),
}


def python_remedies(error):
    """Give each keyword argument that the message spells out."""
    spelt = re.findall(
        r"\b(modalities|library_key|spatial_key|key_added)=(\{.*?\}|smo\.modality\(.*?\)|'.*?')", str(error)
    )
    assert spelt
    return [{name: eval(value, {"smo": smo})} for name, value in spelt]


@pytest.mark.parametrize("fault", FAULTY)
def test_remedies_of_fit(fault):
    data = FAULTY[fault]()
    with pytest.raises(smo.InputError) as refusal:
        smo.fit(data, config=QUICK)
    for remedy in python_remedies(refusal.value):
        model = smo.fit(data.copy(), config=QUICK, **remedy)
        assert len(model.modalities) == len(getattr(data, "mod", "X"))


def test_a_remedy_keeps_what_an_earlier_one_chose():
    data, options = smo.datasets.simulate(400, 40, 100, n_proteins=0), {}
    for adata in data.mod.values():
        logs(adata)
    for _ in data.mod:
        with pytest.raises(smo.InputError) as refusal:
            smo.fit(data, **options)
        options = python_remedies(refusal.value)[0]
    assert options == {"modalities": {"rna": "continuous", "atac": "continuous"}}


@pytest.mark.parametrize("make", [rna, multiome])
def test_remedies_for_values_that_were_normalised_after_the_fit(make):
    data = make()
    smo.fit(data, config=QUICK)
    adata = data if make is rna else data["rna"]
    adata.layers["counts"] = adata.X.copy()
    before = smo.spatial_effects(data, "rna").table
    with pytest.raises(smo.InputError) as refusal:
        smo.spatial_effects(logs(data), "rna")
    from_counts, as_they_are = (smo.spatial_effects(data, "rna", **remedy) for remedy in python_remedies(refusal.value))
    assert from_counts.table.equals(before)
    assert as_they_are.table["pval"].notna().all()


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.setattr(results, "write_analysis", lambda analysis, path, title: path.write_text(title) and {})

    def run(data, *options):
        path = tmp_path / ("in.h5ad" if isinstance(data, AnnData) else "in.h5mu")
        smo.io.write(data, path)
        return main(
            [
                "run",
                str(path),
                "-o",
                str(tmp_path / "out"),
                "--overwrite",
                "-q",
                "--epochs",
                "1",
                "--niches",
                "2",
                *options,
            ]
        )

    return run


@pytest.mark.parametrize("fault", FAULTY)
def test_remedies_of_the_command(run, capsys, monkeypatch, fault):
    for after_the_fit in ("_analyse", "_publish"):
        monkeypatch.setattr(commands, after_the_fit, lambda *_: None)
    data = FAULTY[fault]()
    assert run(data) == 2
    remedies = re.findall(r"\((?:run )?(--[^)]*)\)", capsys.readouterr().err)
    assert remedies
    for remedy in remedies:
        assert run(data, *shlex.split(remedy)) == 0


def test_the_command_works_around_the_users_x_spatial(run, tmp_path):
    adata = rna()
    adata.obsm["X_spatial"] = adata.obsm.pop("spatial")
    assert run(adata, "--spatial-key", "X_spatial") == 0
    annotated = tmp_path / "out/annotated.h5ad"
    np.testing.assert_array_equal(smo.io.read(annotated).obsm["X_spatial"], adata.obsm["X_spatial"])
    smo.io.write_table(adata.to_df().iloc[:, :3], tmp_path / "features.csv")
    assert main(["effects", str(annotated), str(tmp_path / "features.csv"), "-o", str(tmp_path / "more"), "-q"]) == 0
    model = str(tmp_path / "out/model.safetensors")
    assert (
        main(["apply", model, str(tmp_path / "in.h5ad"), "-o", str(tmp_path / "applied"), "-q", "--niches", "2"]) == 0
    )
