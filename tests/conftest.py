import os
from pathlib import Path
from unittest.mock import patch

import numba
import pytest
import torch

import simvi_mo as smo
from simvi_mo._utils.torch_defaults import torch_threads_kept


def pytest_sessionstart():
    """Start numba's pool now, or whichever test first calls scanpy would change the rounding of all later fits."""
    with torch_threads_kept():
        numba.get_num_threads()


@pytest.fixture(autouse=True)
def threads_stay_as_they_were():
    before = torch.get_num_threads()
    yield
    assert torch.get_num_threads() == before


@pytest.fixture(scope="session")
def real_data():
    if "SIMVI_MO_DATA" not in os.environ:
        pytest.skip("set SIMVI_MO_DATA to the folder of real data")
    return Path(os.environ["SIMVI_MO_DATA"])


@pytest.fixture(scope="session")
def muon():
    """Its import makes umap compile for minutes, and no test calls that code."""
    pytest.importorskip("scanpy")
    with patch("numba.core.config.DISABLE_JIT", True):
        return pytest.importorskip("muon", exc_type=ImportError)


@pytest.fixture(scope="session")
def small_tissue():
    """RNA, ATAC and protein of one section, not fitted. It is shared, so copy it before changing it."""
    return smo.datasets.simulate(600, 60, 200, n_proteins=12)


@pytest.fixture(scope="session")
def small_fit(small_tissue):
    """A briefly trained model, and the copy of `small_tissue` that it annotated."""
    mdata = small_tissue.copy()
    return smo.fit(mdata, config=smo.Config(epochs=3, progress=False)), mdata


@pytest.fixture(scope="session")
def small_model(small_fit):
    return small_fit[0]


@pytest.fixture(scope="session")
def small_fitted(small_fit):
    """It is shared, so copy it before changing it."""
    return small_fit[1]


@pytest.fixture(scope="session")
def default_fit():
    """A model with default settings, and the three-modality tissue that it annotated."""
    mdata = smo.datasets.simulate(3000, 200, 1500)
    return smo.fit(mdata, config=smo.Config(progress=False)), mdata


@pytest.fixture(scope="session")
def trained_model(default_fit):
    return default_fit[0]


@pytest.fixture(scope="session")
def trained(default_fit):
    """It is shared, so copy it before changing it."""
    return default_fit[1]
