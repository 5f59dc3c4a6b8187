"""What the closed-form stage cannot do: responses that are not linear, denoised values and missing modalities."""

import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from anndata import AnnData
from mudata import MuData
from pyro.distributions import GammaPoisson
from scipy.spatial import KDTree
from sklearn.linear_model import LinearRegression
from torch import nn

import simvi_mo as smo
from simvi_mo._utils.arrays import demean
from simvi_mo._utils.matrices import dense
from simvi_mo.plugin import Modality

QUICK = {"epochs": 3, "progress": False}


def correlation(first, second):
    return np.corrcoef(np.ravel(first), np.ravel(second))[0, 1]


def gated_tissue(log_fold):
    """Genes that rise only beside both of two types, with the cause, the true means and the model."""
    rng = np.random.default_rng(0)
    xy, cell_type = rng.random((4000, 2)), rng.integers(6, size=4000)
    around = cell_type[KDTree(xy).query(xy, 7)[1][:, 1:]]
    cause = ((around == 0).any(1) & (around == 1).any(1)).astype(float)
    shares = np.exp(rng.normal(0, 0.8, (6, 150))[cell_type] + np.outer(cause, np.arange(150) < 20) * log_fold)
    means = 300 * shares / shares.sum(1, keepdims=True)
    adata = AnnData(rng.poisson(means).astype(np.float32), obsm={"spatial": xy})
    return adata, cause, means, smo.fit(adata, config={"progress": False})


@pytest.fixture(scope="module")
def gated():
    return gated_tissue(0.4)


def test_a_response_that_splits_each_type_in_two_is_still_learned():
    adata, cause, *_ = gated_tissue(1.0)
    assert LinearRegression().fit(adata.obsm["X_spatial"], cause).score(adata.obsm["X_spatial"], cause) > 0.75


def test_training_learns_an_interaction_and_keeps_it_out_of_identity(gated):
    adata, cause, *_ = gated
    untrained = adata.copy()
    smo.fit(untrained, config=QUICK | {"learning_rate": 0})
    before, after, leak = (
        LinearRegression().fit(values, cause).score(values, cause)
        for values in (untrained.obsm["X_spatial"], adata.obsm["X_spatial"], adata.obsm["X_intrinsic"])
    )
    assert after > before + 0.15
    assert leak < 0.1


def test_predictions_are_denoised_counts_and_average_surroundings_remove_the_response(gated):
    adata, cause, means, model = gated
    observed, average = model.predict(adata, "rna"), model.predict(adata, surroundings="average")
    assert observed.index.equals(adata.obs_names)
    assert observed.columns.equals(adata.var_names)
    assert np.square(observed - means).mean(axis=None) < 0.2 * np.square(adata.X - means).mean()
    assert correlation((observed - average).iloc[:, :20].sum(axis=1), cause) > 0.75
    assert abs(correlation(average.iloc[:, :20].sum(axis=1), cause)) < 0.25
    pd.testing.assert_frame_equal(model.predict(adata, features=["7", "3"]), observed[["7", "3"]])


@pytest.mark.parametrize("key", ["atac", "protein"])
def test_a_modality_that_new_data_lack_is_predicted_beyond_the_cell_type(trained_model, trained, key):
    rna = trained["rna"]
    alone = MuData({"rna": AnnData(rna.X, rna.obs[[]], rna.var[[]], obsm={"spatial": trained.obsm["spatial"]})})
    predicted, types = trained_model.predict(alone, key).to_numpy(), trained.obs["cell_type"].cat.codes.to_numpy()
    counts = dense(trained[key].X)
    measured = counts / counts.sum(1, keepdims=True) * np.median(counts.sum(1))
    measured = np.log1p(measured) if key == "protein" else measured
    assert np.square(measured - predicted).mean() < np.square(demean(measured, types)).mean()
    assert correlation(demean(predicted, types), demean(measured, types)) > 0.03
    assert "X_spatial" not in alone.obsm


class PyroDecoder(nn.Linear):
    def forward(self, hidden, target):
        return GammaPoisson(5.0, 5 / (super().forward(hidden).softmax(1) * target["x"].sum(1, keepdim=True) + 1e-6))


class PyroCounts(Modality):
    api_version = 1

    def decoder(self, n_hidden):
        return PyroDecoder(n_hidden, len(self.features))


def test_a_plugin_with_a_pyro_distribution_trains_and_predicts_its_mean(small_tissue):
    mdata, counts = small_tissue.copy(), dense(small_tissue["protein"].X)
    smo.testing.check_modality(PyroCounts(), mdata["protein"])
    model = smo.fit(mdata, {"rna": "rna", "protein": PyroCounts()}, config=QUICK | {"epochs": 20})
    assert correlation(model.predict(mdata, "protein"), counts / counts.sum(1, keepdims=True)) > 0.8
    with pytest.raises(smo.InputError, match="Include some cells"):
        model.predict(MuData({"rna": mdata["rna"]}), "protein")


def test_what_cannot_be_predicted_is_refused(small_model, small_tissue):
    for options, message in [
        ({}, "Say which modality"),
        ({"modality": "RNA"}, "Did you mean 'rna'"),
        ({"modality": "rna", "surroundings": "mean"}, "average"),
    ]:
        with pytest.raises(smo.InputError, match=message):
            small_model.predict(small_tissue, **options)
    adata = small_tissue["rna"].copy()
    model = smo.fit(adata, smo.modality("rna", n_top_genes=20), config=QUICK)
    left_out = adata.var_names.difference(model.predict(adata).columns)
    assert len(left_out) == adata.n_vars - 20
    with pytest.raises(smo.InputError, match="n_top_genes=None"):
        model.predict(adata, features=left_out[0])


def test_only_attention_imports_torch_geometric():
    script = """
import sys, simvi_mo as smo
data = smo.datasets.simulate(200, 20, 0, n_proteins=0)
smo.fit(data, config={"epochs": 1})
assert "torch_geometric" not in sys.modules
layer = smo.fit(data, preset="paper", config={"epochs": 1}).network.attention.layer
assert type(layer) is sys.modules["torch_geometric"].nn.GATv2Conv
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
