import re
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy import sparse
from torch import nn
from torch.distributions import Normal

import simvi_mo as smo
from simvi_mo.plugin import Modality
from simvi_mo.testing import CHECKS, check_modality, parametrize_checks


@pytest.fixture(scope="module")
def mdata():
    return smo.datasets.simulate(120, 40, 150)


class Decoder(nn.Linear):
    def forward(self, hidden, target):
        return Normal(super().forward(hidden), 1.0, validate_args=False)


@dataclass(kw_only=True, eq=False)
class Sound(Modality):
    """Each class below breaks this one in one way."""

    api_version = 1

    def fit(self, adata, seed):
        self.state["centre"] = self.logs(adata).mean(0)

    def logs(self, adata):
        return np.log1p(self.matrix(adata).toarray())

    def encoder_input(self, adata):
        return self.logs(adata) - self.state["centre"]

    def target(self, adata):
        return {"x": self.logs(adata)}

    def decoder(self, n_hidden):
        return Decoder(n_hidden, len(self.features))


def with_decoder(decoder):
    return type(decoder.__name__, (Sound,), {"decoder": lambda self, n_hidden: decoder(n_hidden, len(self.features))})


class FlatCovariates(Sound):
    def covariates(self, adata):
        return self.logs(adata).sum(1)


class SelectedOutcome(Sound):
    def outcome(self, adata, covariates):
        return self.logs(adata)[:, :5]


class ScalesInPlace(Sound):
    def fit(self, adata, seed):
        super().fit(adata, seed)
        adata.X *= 2


class AnnotatesInput(Sound):
    def representations(self, adata):
        adata.obs["total"] = self.logs(adata).sum(1)
        return {}


class SkipsStoredZeros(Sound):
    def fit(self, adata, seed):
        self.state["centre"] = float(np.log1p(adata.X.data if sparse.issparse(adata.X) else adata.X).mean())


class CentresEachChunk(Sound):
    def encoder_input(self, adata):
        return self.logs(adata) - self.logs(adata).mean(0)


class UsesRowNumbers(Sound):
    def covariates(self, adata):
        return np.arange(adata.n_obs)[:, None]


class RefitsOnValidation(Sound):
    def validate(self, adata):
        self.fit(adata, 0)


class LogsDepth(Sound):
    def covariates(self, adata):
        return np.log(self.logs(adata).sum(1, keepdims=True))


class RootOfDepth(Decoder):
    def forward(self, hidden, target):
        mean = super().forward(hidden, target).loc
        return Normal(mean, 1 + (mean.square() * target["x"].sum(1, keepdim=True)).sqrt() / 100, validate_args=False)


class DividesBySpread(Sound):
    def fit(self, adata, seed):
        self.state["spread"] = self.logs(adata).std(0)

    def encoder_input(self, adata):
        return self.logs(adata) / self.state["spread"]


class LearnsIntoAttribute(Sound):
    centre = 0

    def fit(self, adata, seed):
        self.centre = self.logs(adata).mean(0)

    def encoder_input(self, adata):
        return self.logs(adata) - self.centre


class UnregisteredTensor(Decoder):
    def __init__(self, n_hidden, n_features):
        super().__init__(n_hidden, n_features)
        self.mixing = torch.randn(n_hidden, n_hidden) / 4

    def forward(self, hidden, target):
        return super().forward(hidden @ self.mixing, target)


class IgnoresSeed(Sound):
    def fit(self, adata, seed):
        self.state["centre"] = np.random.default_rng().permutation(self.logs(adata))[:10].mean(0)


class SeedsGlobally(Sound):
    def fit(self, adata, seed):
        np.random.seed(seed)  # noqa: NPY002
        super().fit(adata, seed)


class IgnoresHidden(Decoder):
    def forward(self, hidden, target):
        return super().forward(hidden * 0, target)


class Detached(Decoder):
    def forward(self, hidden, target):
        return Normal(super().forward(hidden, target).loc.detach(), 1.0)


BROKEN = {
    FlatCovariates: {"shapes_are_right"},
    SelectedOutcome: {"shapes_are_right"},
    ScalesInPlace: {"input_is_untouched"},
    AnnotatesInput: {"input_is_untouched"},
    SkipsStoredZeros: {"dense_equals_sparse"},
    CentresEachChunk: {"rows_are_independent"},
    UsesRowNumbers: {"rows_are_independent"},
    RefitsOnValidation: {"new_data_does_not_refit"},
    LogsDepth: {"empty_cells_stay_finite"},
    with_decoder(RootOfDepth): {"empty_cells_stay_finite"},
    DividesBySpread: {"empty_features_stay_finite"},
    LearnsIntoAttribute: {"state_survives_saving"},
    with_decoder(UnregisteredTensor): {"state_survives_saving"},
    IgnoresSeed: {"seeds_reproduce", "dense_equals_sparse"},  # the latter also compares two fits
    SeedsGlobally: {"seeds_reproduce"},
    with_decoder(IgnoresHidden): {"likelihood_can_learn"},
    with_decoder(Detached): {"likelihood_can_learn"},
}


@pytest.mark.parametrize("broken", BROKEN)
@pytest.mark.filterwarnings("ignore:(invalid value|divide by zero) encountered:RuntimeWarning")
def test_a_fault_fails_its_own_check(mdata, broken):
    with pytest.raises(AssertionError) as failure:
        check_modality(broken(), mdata["rna"])
    assert set(re.findall(r"^- (\w+):", str(failure.value), re.MULTILINE)) == BROKEN[broken]


def test_every_check_has_a_fault():
    assert set().union(*BROKEN.values()) == {check.name for check in CHECKS}


@parametrize_checks
@pytest.mark.parametrize("name", ["rna", "atac", "protein"])
def test_built_in_plugins_pass(check, mdata, name):
    check(name, mdata[name])


def test_checking_changes_nothing(mdata):
    modality, counts, torch_state = Sound(), mdata["rna"].X.copy(), torch.get_rng_state()
    check_modality(modality, mdata["rna"])
    assert (modality.state, modality.features) == ({}, [])
    assert (counts != mdata["rna"].X).nnz == 0
    assert torch.equal(torch.get_rng_state(), torch_state)


def test_unsuitable_data_is_an_input_error(mdata):
    for data in (mdata, mdata["rna"][:5]):
        with pytest.raises(smo.InputError, match="at least 20 cells"):
            check_modality(Sound(), data)


def test_testing_imports_without_pytest():
    script = "import sys; sys.modules['pytest'] = None; import simvi_mo.testing"
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0


def test_the_smallest_plugin_in_the_guide_is_short():
    guide = (Path(__file__).parents[2] / "docs" / "plugins.md").read_text("utf-8")
    source = re.search(r"```python\n(.*?)```", guide, re.DOTALL)[1]
    assert "(Modality):" in source
    assert len(source.splitlines()) <= 25
