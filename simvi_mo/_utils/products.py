"""Large products and logarithms of NumPy arrays, by torch's kernels, which run two to four times as fast as NumPy's.

Each function imports torch itself, so that tools which need none of them start without it.
"""

import numpy as np
from scipy import sparse


def product(left: np.ndarray | sparse.spmatrix, right: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
    """Give ``left @ right`` in float32. A dense `left` may be a transposed view or a stack, and may write to `out`."""
    import torch

    shape = (*left.shape[:-1], right.shape[-1])
    if not left.size or not right.size:
        return np.zeros(shape, np.float32)
    if isinstance(left, np.ndarray):
        result = np.empty(shape, np.float32) if out is None else out
        torch.matmul(torch.from_numpy(_plain(left)), torch.from_numpy(_plain(right)), out=torch.from_numpy(result))
        return result
    left = left.tocsr()
    parts = left.indices, np.require(right, np.float32, ["C", "W"]), left.indptr, _plain(left.data)
    columns, table, starts, weights = map(torch.from_numpy, parts)
    # This is a sparse product too, and faster than SciPy's or torch.sparse's.
    return torch.nn.functional.embedding_bag(
        columns, table, starts, mode="sum", per_sample_weights=weights, include_last_offset=True
    ).numpy()


def log1p(values: np.ndarray) -> np.ndarray:
    """Give ``log(1 + values)`` in float32."""
    import torch

    return torch.from_numpy(_plain(values)).log1p().numpy()


def expm1(values: np.ndarray) -> np.ndarray:
    """Give ``exp(values) - 1`` in float32."""
    import torch

    return torch.from_numpy(_plain(values)).expm1().numpy()


def _plain(values: np.ndarray) -> np.ndarray:
    """torch takes neither read-only arrays nor reversed ones."""
    return np.require(values, np.float32, ["W"] if min(values.strides, default=0) >= 0 else ["W", "C", "O"])
