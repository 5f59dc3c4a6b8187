"""Files of every released format version still open, whole. Never rewrite one: add a folder for each new version.

`python tests/test_formats.py FOLDER` writes one.
"""

import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import simvi_mo as smo
from simvi_mo._utils.archives import FORMAT_VERSIONS
from simvi_mo.data.slots import FORMAT_VERSION

FOLDERS = sorted((Path(__file__).parent / "formats").glob("v*"))
each_version = pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)


def test_the_newest_version_has_a_folder():
    assert f"v{max(FORMAT_VERSION, *FORMAT_VERSIONS.values())}" in [folder.name for folder in FOLDERS]


@each_version
def test_a_model_gives_its_embeddings(folder):
    stored, model = smo.io.read(folder / "annotated.h5mu"), smo.load(folder / "model.safetensors")
    embedded = model.transform(stored.copy())
    for slot in ("X_intrinsic", "X_spatial", "X_niche"):
        np.testing.assert_allclose(embedded.obsm[slot], stored.obsm[slot], atol=2e-3)
    np.testing.assert_allclose(embedded["atac"].obsm["X_lsi"], stored["atac"].obsm["X_lsi"], atol=2e-3)
    assert model.history["step"].is_monotonic_increasing
    assert set(model.diagnostics().modality_shares["X_spatial"]) == {"rna", "atac", "protein"}


@each_version
def test_effects_give_their_values(folder):
    effects, expected = smo.load_effects(folder / "effects.safetensors"), np.load(folder / "expected.npz")
    np.testing.assert_allclose(effects.values(), expected["values"], atol=1e-5)
    np.testing.assert_allclose(effects.by_archetype()[["effect", "lower"]], expected["by_archetype"], atol=1e-5)
    np.testing.assert_array_equal(effects.table["pval"], expected["pval"])
    np.testing.assert_array_equal(effects.positivity, expected["positivity"])


@each_version
def test_an_annotated_file_still_gives_effects(folder):
    stored = smo.io.read(folder / "annotated.h5mu")
    effects = smo.spatial_effects(stored, "protein")
    assert stored["protein"].var["is_spatial"][effects.table["pval"].idxmin()]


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
    np.savez(folder / "expected.npz", pval=effects.table["pval"], positivity=effects.positivity, **expected)
