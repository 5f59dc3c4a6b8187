import anndata as ad
import numpy as np
import pytest
from scipy import sparse

import simvi_mo as smo
from simvi_mo._utils import streaming

VALUES = np.random.default_rng(0).poisson(0.5, (1500, 6)).astype(np.float32)
ROWS = {
    "all": np.arange(1500),
    "shuffled": np.random.default_rng(0).permutation(1500),
    "scattered and repeated": np.array([1400, 3, 250, 3, 1499]),
    "none": np.arange(0),
}


@pytest.fixture(params=[np.asarray, sparse.csr_matrix, sparse.csc_matrix])
def values(request):
    return request.param(VALUES)


@pytest.fixture(params=["memory", "h5ad", "zarr"])
def matrix(request, values, tmp_path):
    if request.param == "memory":
        return values
    path = tmp_path / f"data.{request.param}"
    getattr(ad.AnnData(values), f"write_{request.param}")(path)
    return smo.io.read(path, backed=True).X


def test_any_rows_of_any_storage_come_in_the_order_asked_for(matrix, monkeypatch):
    monkeypatch.setattr(streaming, "VALUES_PER_CHUNK", 1)
    for rows in ROWS.values():
        np.testing.assert_array_equal(streaming.read_rows(streaming.by_rows(matrix), rows).toarray(), VALUES[rows])
        found = np.full((len(rows), 6), np.nan)
        for part, block in streaming.row_blocks(matrix, rows, "Reading"):
            assert block.shape[0] <= 256
            found[part] = block.toarray()
        np.testing.assert_array_equal(found, VALUES[rows])


def test_blocks_are_copies_and_finite():
    matrix = sparse.csr_matrix(VALUES, dtype=np.float64)
    next(streaming.row_blocks(matrix, ROWS["all"], "Reading"))[1].data[:] = 0
    np.testing.assert_array_equal(matrix.toarray(), VALUES)
    matrix.data[-1] = np.nan
    with pytest.raises(smo.InputError, match="NaN or infinite"):
        list(streaming.row_blocks(matrix, ROWS["all"], "Reading"))
