"""Large products and logarithms of NumPy arrays, by torch's kernels, which run two to four times as fast as NumPy's.

Each function imports torch itself, so that tools which need none of them start without it.
"""

import numpy as np
from scipy import sparse

#: The values in a vector register. A sparse product is three times as slow unless its width is a multiple of this.
LANES = 8


def product(left: np.ndarray | sparse.spmatrix, right: np.ndarray) -> np.ndarray:
    """Give ``left @ right`` in float32. A dense `left` may be a transposed view or a stack."""
    import torch

    shape = (*left.shape[:-1], right.shape[-1])
    if not left.size or not right.size:
        return np.zeros(shape, np.float32)
    if isinstance(left, np.ndarray):
        result = np.empty(shape, np.float32)
        torch.matmul(torch.from_numpy(_plain(left)), torch.from_numpy(_plain(right)), out=torch.from_numpy(result))
        return result
    left = left.tocsr()
    parts = left.indices, padded(right), left.indptr, _plain(left.data)
    columns, table, starts, weights = map(torch.from_numpy, parts)
    # This is a sparse product too, and faster than SciPy's or torch.sparse's.
    return torch.nn.functional.embedding_bag(
        columns, table, starts, mode="sum", per_sample_weights=weights, include_last_offset=True
    ).numpy()[:, : shape[1]]


def padded(values: np.ndarray) -> np.ndarray:
    """Append as many columns of zeros as sparse products need to be fast."""
    if not (extra := -values.shape[1] % LANES):
        return np.require(values, np.float32, ["C", "W"])
    wider = np.zeros((len(values), values.shape[1] + extra), np.float32)
    wider[:, :-extra] = values
    return wider


def subtract_product(values: np.ndarray, left: np.ndarray | sparse.spmatrix, right: np.ndarray) -> np.ndarray:
    """Subtract ``left @ right`` from float32 `values` in place, and give them."""
    import torch

    if isinstance(left, np.ndarray):
        torch.from_numpy(values).addmm_(torch.from_numpy(_plain(left)), torch.from_numpy(_plain(right)), alpha=-1)
    else:
        values -= product(left, right)
    return values


def for_products(matrix: sparse.csr_matrix) -> np.ndarray | sparse.csr_matrix:
    """Give the matrix as an array if it is full enough for dense products to be the faster."""
    return matrix.toarray() if matrix.nnz * LANES >= np.prod(matrix.shape) else matrix


def log1p(values: np.ndarray) -> np.ndarray:
    """Give ``log(1 + values)`` in float32."""
    import torch

    return torch.from_numpy(_plain(values)).log1p().numpy()


def expm1(values: np.ndarray) -> np.ndarray:
    """Give ``exp(values) - 1`` in float32."""
    import torch

    return torch.from_numpy(_plain(values)).expm1().numpy()


def normal_tail(values: np.ndarray) -> np.ndarray:
    """Give the chance that a standard normal variable exceeds `values`, in float32."""
    import torch

    return torch.from_numpy(_plain(values * 0.5**0.5)).erfc_().mul_(0.5).numpy()


def at_least(values: np.ndarray, floor: float) -> np.ndarray:
    """Give ``maximum(values, floor)`` in float32."""
    import torch

    return torch.from_numpy(_plain(values)).clamp_min(floor).numpy()


def _plain(values: np.ndarray) -> np.ndarray:
    """torch takes neither read-only arrays nor reversed ones."""
    return np.require(values, np.float32, ["W"] if min(values.strides, default=0) >= 0 else ["W", "C", "O"])
