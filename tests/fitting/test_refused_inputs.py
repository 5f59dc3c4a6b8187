"""Mistakes stop `fit` before training, name the cause and the remedy, and leave the data as they were."""

import numpy as np
import pytest
import safetensors.numpy
from mudata import MuData
from scipy import sparse

import simvi_mo as smo
from simvi_mo._utils.formats import MIGRATIONS
from simvi_mo.io.compat import without_pulling
from simvi_mo.vae.training import Trainer


@pytest.fixture
def mdata(small_tissue):
    return small_tissue.copy()


@pytest.fixture
def refused(monkeypatch):
    def check(data, message, **options):
        monkeypatch.setattr(Trainer, "run", lambda self: pytest.fail("training began"))
        before = set(data.obsm), set(data.uns)
        with pytest.raises(smo.InputError, match=message):
            smo.fit(data, **options)
        assert (set(data.obsm), set(data.uns)) == before

    return check


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"spatial_key": "Spatial"}, "Did you mean 'spatial'"),
        ({"library_key": "sections"}, "Did you mean 'section'"),
        ({"batch_key": "Section"}, "Did you mean 'section'"),
        ({"labels_key": "celltype"}, "Did you mean 'cell_type'"),
        ({"graph_key": "graph"}, "not in obsp"),
        ({"modalities": ["rna", "atac_"]}, "Did you mean 'atac'"),
        ({"modalities": {"rna": "rnaa"}}, "Did you mean 'rna'"),
        ({"modalities": {"rna": 3}}, "plugin's name or an instance"),
        ({"modalities": 3}, "plugin's name or an instance"),
        ({"modalities": {"rna": smo.modality("rna", layer="counts")}}, "not in layers"),
        ({"preset": "papers"}, "Did you mean 'paper'"),
        ({"config": {"epoch": 3}}, "Did you mean 'epochs'"),
        ({"config": {"graph": "radius", "radius": 1e-3}}, "No cell has a neighbour"),
        ({"config": {"graph": "radius", "radius": 1e9}}, "smaller radius"),
        ({"config": {"n_neighbors": 100_000}}, "limit is 500"),
        ({"config": {"n_hidden": 10**6}}, r"needs about [\d,]+ GB"),
        ({"spatial_key": "true_intrinsic"}, "Keep only x, y"),
        ({"library_key": ["section", "region"]}, "one obs column"),
        ({"key_added": "a/b"}, "key_added"),
        ({"seed": -1}, "seed"),
    ],
    ids=str,
)
def test_wrong_options(mdata, refused, options, message):
    refused(mdata, message, **options)


def test_a_path_is_not_data():
    with pytest.raises(smo.InputError, match=r"simvi_mo\.io\.read"):
        smo.fit("tissue.h5ad")


def test_no_barcode_in_common(mdata, refused):
    atac = mdata["atac"].copy()
    atac.obs_names += "-1"
    with without_pulling():
        refused(MuData({"rna": mdata["rna"].copy(), "atac": atac}), "no barcode in common.*suffixes")


@pytest.mark.filterwarnings("ignore:Duplicated obs_names", "ignore:(Observation |obs_)names are not unique")
def test_repeated_barcodes_in_different_orders(mdata, refused):
    for adata in mdata.mod.values():
        adata.obs_names = [f"spot{row % 300}" for row in range(600)]
    with without_pulling():
        refused(MuData({"rna": mdata["rna"].copy(), "atac": mdata["atac"][::-1].copy()}), "Make barcodes unique")


def test_a_modality_without_a_plugin(mdata, refused):
    with without_pulling():
        refused(MuData({"rna": mdata["rna"].copy(), "ions": mdata["protein"].copy()}), "--modality ions=")


@pytest.mark.parametrize(
    ("position", "message"),
    [(np.nan, "No cell has a neighbour"), (0.0, "No cell has a neighbour"), ("a", "not numeric")],
)
def test_useless_coordinates(mdata, refused, position, message):
    mdata.obsm["spatial"] = np.full((600, 2), position)
    refused(mdata, message)


def test_modalities_that_disagree(mdata, refused):
    del mdata.obsm["spatial"], mdata.obs["cell_type"]
    mdata["atac"].obs["cell_type"] = "other"
    refused(mdata, "disagree.*'atac:cell_type'", labels_key="cell_type")
    mdata["atac"].obsm["spatial"] = mdata["atac"].obsm["spatial"][::-1]
    refused(mdata, r"disagree on obsm\['spatial'\]")


@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize("key", ["rna", "atac", "protein"])
def test_values_that_are_not_finite(mdata, refused, key, value):
    mdata[key].X.data[-1] = value
    refused(mdata, f"Modality '{key}'.*NaN or infinite")


def test_text_for_values(mdata, refused):
    mdata["rna"].X = np.full(mdata["rna"].shape, "1,5", object)
    refused(mdata, "'rna'.*Make it numeric")


def test_too_little_data(mdata, refused):
    refused(mdata[:5].copy(), "only 5 cells")
    refused(mdata["rna"][:0].copy(), "only 0 cells")
    refused(mdata["rna"][:, :0].copy(), "no features")
    mdata["atac"].X = sparse.csr_matrix(mdata["atac"].shape)
    refused(mdata, "'atac': Every cell is empty")


def test_a_measurement_is_not_a_label(mdata, refused):
    mdata.obs["area"] = np.arange(600.0)
    refused(mdata, "600 values", batch_key="area")


def test_new_data_with_other_features_or_modalities(mdata, small_model):
    mdata["rna"].var_names = [f"ENSG{index}" for index in range(60)]
    with pytest.raises(smo.InputError, match="60 of the 60 fitted features"):
        small_model.transform(mdata)
    with without_pulling(), pytest.raises(smo.InputError, match="Use the same keys"):
        small_model.transform(MuData({"ions": mdata["protein"].copy()}))


def test_embeddings_from_different_fits(small_fitted):
    mdata = small_fitted.copy()
    smo.fit(mdata, seed=1, key_added="b", config={"epochs": 1})
    mdata.obsm["X_spatial"] = mdata.obsm["X_spatial_b"]
    with pytest.raises(smo.InputError, match="different fits"):
        smo.spatial_effects(mdata, "rna")


def test_damaged_and_foreign_model_files(small_model, tmp_path, monkeypatch):
    path = tmp_path / "model"
    with pytest.raises(smo.InputError, match="no model file"):
        smo.load(path)
    small_model.save(path)
    whole = path.read_bytes()
    flipped = bytearray(whole)
    flipped[len(whole) // 2] ^= 1
    for content in (b"", whole[:100], whole[:-1], b"\x80\x04 a pickle", flipped):
        path.write_bytes(content)
        with pytest.raises(smo.InputError, match="Copy or save it again"):
            smo.load(path)
    safetensors.numpy.save_file({"weight": np.ones(3)}, path)
    with pytest.raises(smo.InputError, match="other tensors"):
        smo.load(path)
    with monkeypatch.context() as later:
        later.setitem(MIGRATIONS, "model", [dict] * 98)
        small_model.save(path)
    with pytest.raises(smo.InputError, match=r"version 99.*Upgrade"):
        smo.load(path)


def test_coordinates_in_a_slot_that_would_be_overwritten(mdata, refused, small_model):
    mdata.obsm["X_spatial"] = mdata["rna"].obsm["spatial"]
    refused(mdata, "would replace the coordinates", spatial_key="X_spatial")
    with pytest.raises(smo.InputError, match="would replace the coordinates"):
        small_model.transform(mdata, spatial_key="X_spatial")
    small_model.transform(mdata, spatial_key="X_spatial", key_added="b")
    assert mdata.obsm["X_spatial"].shape == (600, 2)
