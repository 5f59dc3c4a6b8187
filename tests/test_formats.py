"""Files of every released format version still open, whole. Never rewrite one: add a folder for each new version.

`python tests/test_formats.py FOLDER` writes one.
"""

import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import safetensors

import simvi_mo as smo
from simvi_mo._utils.archives import read_archive, unpack
from simvi_mo._utils.formats import MIGRATIONS, newest_version
from simvi_mo.data.slots import read_fit, read_graph, write_fit

FOLDERS = sorted((Path(__file__).parent / "formats").glob("v*"))
NEWEST = FOLDERS[-1]
each_version = pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)


def test_the_last_folder_has_the_newest_versions():
    for kind in ("model", "effects"):
        with safetensors.safe_open(NEWEST / f"{kind}.safetensors", "np") as archive:
            assert int(archive.metadata()["format_version"]) == newest_version(kind)
    assert smo.io.read(NEWEST / "annotated.h5mu").uns["simvi_mo"]["format_version"] == newest_version("annotation")


@each_version
def test_a_model_gives_its_embeddings(folder):
    stored, model = smo.io.read(folder / "annotated.h5mu"), smo.load(folder / "model.safetensors")
    embedded = model.transform(stored.copy())
    for slot in ("X_intrinsic", "X_spatial"):
        np.testing.assert_allclose(embedded.obsm[slot], stored.obsm[slot], atol=2e-3)
    if read_fit(stored).record.niche_scale:
        np.testing.assert_allclose(embedded.obsm["X_niche"], stored.obsm["X_niche"], atol=2e-3)
    else:  # the same axes, pooled in today's way
        assert np.corrcoef(embedded.obsm["X_niche"][:, 0], stored.obsm["X_niche"][:, 0])[0, 1] > 0.95
    np.testing.assert_allclose(embedded["atac"].obsm["X_lsi"], stored["atac"].obsm["X_lsi"], atol=2e-3)
    assert model.history["step"].is_monotonic_increasing
    assert set(model.diagnostics().modality_shares["X_spatial"]) == {"rna", "atac", "protein"}


def test_a_paper_model_of_version_1_gives_its_embeddings_and_attention_also_when_saved_again(tmp_path):
    data, expected = smo.io.read(FOLDERS[0] / "annotated.h5mu"), np.load(FOLDERS[0] / "paper.npz")
    smo.load(FOLDERS[0] / "paper.safetensors").save(tmp_path / "again")
    model = smo.load(tmp_path / "again")
    model.transform(data)
    for slot in ("X_intrinsic", "X_spatial"):
        np.testing.assert_allclose(data.obsm[slot], expected[slot], atol=1e-4)
    np.testing.assert_allclose(model.attention(data).data, expected["attention"], atol=1e-5)
    assert model.predict(data).notna().all(axis=None)


def test_an_annotated_file_of_version_1_keeps_its_niche_axes_and_says_how_to_get_a_scale():
    stored = smo.io.read(FOLDERS[0] / "annotated.h5mu")
    np.testing.assert_array_equal(read_fit(stored).niche, stored.obsm["X_niche"])
    assert smo.tl.niches(stored, 3).nunique() == 3
    with pytest.raises(smo.InputError, match=r"model\.transform"):
        smo.tl.niches(stored, 3, scale=20)
    smo.load(FOLDERS[0] / "model.safetensors").transform(stored)
    assert smo.tl.niches(stored, 3, scale=20).nunique() == 3


@each_version
def test_effects_give_their_values(folder):
    effects, expected = smo.load_effects(folder / "effects.safetensors"), np.load(folder / "expected.npz")
    np.testing.assert_allclose(effects.values(), expected["values"], atol=1e-5)
    np.testing.assert_allclose(effects.by_archetype()[["effect", "lower"]], expected["by_archetype"], atol=1e-5)
    np.testing.assert_array_equal(effects.table["pval"], expected["pval"])
    np.testing.assert_array_equal(effects.positivity, expected["positivity"])


def test_effects_of_version_1_have_no_rows_by_type_and_can_be_saved_again(tmp_path):
    old, new = (smo.load_effects(folder / "effects.safetensors") for folder in (FOLDERS[0], NEWEST))
    old.save(tmp_path / "again")
    again = smo.load_effects(tmp_path / "again")
    for read in (smo.Effects.values, smo.Effects.by_archetype, smo.Effects.embedding, lambda each: each.table):
        pd.testing.assert_frame_equal(read(again), read(old))
    assert again.by_type.empty
    assert again.cell_types.isna().all()
    assert list(again.by_type) == list(new.by_type)


@each_version
def test_effects_give_their_drivers_or_ask_to_be_estimated_again(folder):
    effects, expected = smo.load_effects(folder / "effects.safetensors"), np.load(folder / "expected.npz")
    if "drivers" in expected:
        np.testing.assert_allclose(effects.drivers()[["effect", "lower", "qval"]], expected["drivers"])
    else:
        assert set(effects.by_type["driver"]) <= {""}
        with pytest.raises(smo.InputError, match="Run spatial_effects again"):
            effects.drivers()


@each_version
def test_an_annotated_file_still_gives_effects(folder):
    stored = smo.io.read(folder / "annotated.h5mu")
    effects = smo.spatial_effects(stored, "protein")
    assert stored["protein"].var["is_spatial"][effects.table["pval"].idxmin()]


@pytest.mark.parametrize(("kind", "load"), [("model", smo.load), ("effects", smo.load_effects)])
def test_saving_again_stores_the_same_keys_and_values(kind, load, tmp_path):
    """If this fails, the format has changed: write a migration, and add a folder."""
    load(NEWEST / f"{kind}.safetensors").save(tmp_path / "again")
    np.testing.assert_equal(read_archive(tmp_path / "again", kind), read_archive(NEWEST / f"{kind}.safetensors", kind))


def test_annotating_again_stores_the_same_keys_and_values():
    stored = smo.io.read(NEWEST / "annotated.h5mu")
    write_fit(stored, read_fit(stored), read_graph(stored), {}, "again")
    again, first = (
        unpack(stored.uns[slot]["json"], stored.uns[slot]["arrays"]) for slot in ("simvi_mo_again", "simvi_mo")
    )
    # The checksums, and the identifier made from them, depend on the processor's rounding.
    np.testing.assert_equal(again | {"fit_id": 0}, first | {"fit_id": 0})
    np.testing.assert_array_equal(stored.obsm["simvi_mo_cells_again"][:, :-2], stored.obsm["simvi_mo_cells"][:, :-2])
    assert stored.uns["simvi_mo_again"]["params"] == stored.uns["simvi_mo"]["params"]


def test_the_paper_presets_weights_and_checkpoints_keep_their_keys(small_tissue, tmp_path):
    """No folder holds these."""
    config = {"epochs": 1, "checkpoint": tmp_path / "state", "checkpoint_every": 1}
    smo.fit(small_tissue.copy(), preset="paper", config=config).save(tmp_path / "model")
    checkpoint, model = read_archive(tmp_path / "state", "checkpoint"), read_archive(tmp_path / "model", "model")
    assert set(checkpoint) == {"run", "step", "history", "moments", "weights"}
    assert model["config"]["checkpoint"] is None
    only_here = model["network"].keys() - read_archive(NEWEST / "model.safetensors", "model")["network"].keys()
    attention = ["att", "bias", "lin_l.weight", "lin_l.bias", "lin_r.weight", "lin_r.bias"]
    assert only_here == {"encoder_batch", "decoders.0.cell_gate.weight", *(f"attention.layer.{n}" for n in attention)}


def test_migrations_run_in_order_from_the_version_of_the_file(monkeypatch, tmp_path):
    def noting(step):
        return lambda stored: (
            stored | {"params": stored["params"] | {"steps": stored["params"].get("steps", "") + step}}
        )

    first = FOLDERS[0] / "effects.safetensors"
    monkeypatch.setitem(MIGRATIONS, "effects", [*MIGRATIONS["effects"], noting("a")])
    smo.load_effects(first).save(tmp_path / "later")
    MIGRATIONS["effects"].append(noting("b"))
    assert [smo.load_effects(path).params["steps"] for path in (first, tmp_path / "later")] == ["ab", "ab"]


def test_an_annotated_file_is_migrated_as_it_is_read_and_refused_by_an_earlier_release(monkeypatch):
    def negating(stored):
        record = stored["record"] | {"n_trained": -stored["record"]["n_trained"]}
        return {"record": record, "obsm": stored["obsm"] | {"X_niche": -stored["obsm"]["X_niche"]}}

    data = smo.io.read(NEWEST / "annotated.h5mu")
    with monkeypatch.context() as later:
        later.setitem(MIGRATIONS, "annotation", [*MIGRATIONS["annotation"], negating])
        write_fit(data, read_fit(data), read_graph(data), {}, "later")
        for fit in (read_fit(data), read_fit(data, "later")):
            assert fit.record.n_trained == -3
            np.testing.assert_array_equal(fit.niche, -data.obsm["X_niche"])
    with pytest.raises(smo.InputError, match=r"newer than this release's.*Upgrade"):
        read_fit(data, "later")


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    mdata = smo.datasets.simulate(240, 20, 30, n_proteins=10, strength=1.5, n_sections=2, store_effects=False)
    sizes = {"n_hidden": 8, "n_decoder_hidden": 8, "n_intrinsic": 4, "n_spatial": 4, "n_components": 8}
    modalities = {"rna": "rna", "atac": smo.modality("atac", n_components=4), "protein": "protein"}
    model = smo.fit(mdata, modalities, library_key="section", labels_key="cell_type", config=sizes)
    with_gaps = pd.DataFrame(mdata["protein"].X.log1p().toarray(), mdata.obs_names, mdata["protein"].var_names)
    with_gaps.iloc[:20, 0] = np.nan
    effects = smo.spatial_effects(mdata, with_gaps)
    model.save(folder / "model.safetensors")
    effects.save(folder / "effects.safetensors")
    smo.io.write(mdata, folder / "annotated.h5mu")
    expected = {"values": effects.values(), "by_archetype": effects.by_archetype()[["effect", "lower"]]}
    expected["drivers"] = effects.drivers()[["effect", "lower", "qval"]]
    np.savez(folder / "expected.npz", pval=effects.table["pval"], positivity=effects.positivity, **expected)
