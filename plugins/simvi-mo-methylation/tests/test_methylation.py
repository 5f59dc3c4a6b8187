import numpy as np
import pyro
import pytest
import torch
from anndata import AnnData
from scipy import stats

import simvi_mo as smo
from simvi_mo_methylation import BetaBinomialDecoder, Methylation
from simvi_mo_methylation.simulation import simulate_methylation

METHYLATED = np.array([[0, 0, 3], [0, 0, 0], [40, 1, 2]], np.float32)
COVERED = np.array([[0, 4, 3], [0, 0, 0], [90, 2, 5]], np.float32)


@pytest.fixture(scope="module")
def adata():
    cells = smo.datasets.simulate(200, 10, 0, n_proteins=0)
    return simulate_methylation(cells.obs["cell_type"], cells.obsm["spatial"], n_regions=60)


@smo.testing.parametrize_checks
def test_contract(check, adata):
    check(Methylation(), adata)


def test_both_matrices_can_be_layers(adata):
    moved = AnnData(obs=adata.obs, var=adata.var, layers={"mc": adata.X, "cov": adata.layers["coverage"]})
    smo.testing.check_modality(Methylation(layer="mc", coverage_layer="cov"), moved)


def test_likelihood_matches_scipy():
    fraction = np.array([0.3, 0.5, 0.9], np.float32)
    target = {"x": torch.tensor(METHYLATED), "coverage": torch.tensor(COVERED)}
    found = BetaBinomialDecoder(4, fraction)(torch.zeros(3, 4), target)
    assert isinstance(found, pyro.distributions.BetaBinomial)
    expected = stats.betabinom.logpmf(METHYLATED, COVERED, np.exp(2) * fraction, np.exp(2) * (1 - fraction))
    np.testing.assert_allclose(found.log_prob(target["x"]).detach(), expected, atol=1e-3)


def test_a_fit_predicts_the_methylated_fraction(adata):
    adata = adata.copy()
    adata.obsm["spatial"] = np.random.default_rng(0).random((adata.n_obs, 2))
    predicted = smo.fit(adata, Methylation(), config={"epochs": 30}).predict(adata)
    methylated, covered = (reads.toarray().sum(0) for reads in Methylation().reads(adata))
    np.testing.assert_allclose(predicted.mean(), methylated / covered, atol=0.12)


def test_unobserved_is_not_unmethylated():
    adata, modality = AnnData(METHYLATED, layers={"coverage": COVERED}), Methylation()
    modality.fit(adata, 0)
    np.testing.assert_array_equal(modality.outcome(adata, modality.covariates(adata))[0], [np.nan, 0, 1])
    np.testing.assert_array_equal(np.sign(modality.encoder_input(adata).toarray()[0]), [0, -1, 1])


@pytest.mark.parametrize(
    ("methylated", "layers", "message"),
    [
        (METHYLATED / 100, {"coverage": COVERED}, "not fractions"),
        (METHYLATED * np.nan, {"coverage": COVERED}, "or NaN"),
        (COVERED, {"coverage": METHYLATED}, "must count all reads"),
        (METHYLATED, {"Coverage": COVERED}, "Did you mean 'Coverage'"),
    ],
)
def test_other_values_are_refused(methylated, layers, message):
    with pytest.raises(smo.InputError, match=message):
        Methylation().validate(AnnData(methylated, layers=layers))
