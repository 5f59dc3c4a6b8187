import os
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def real_data():
    if "SIMVI_MO_DATA" not in os.environ:
        pytest.skip("set SIMVI_MO_DATA to the folder of real data")
    return Path(os.environ["SIMVI_MO_DATA"])
