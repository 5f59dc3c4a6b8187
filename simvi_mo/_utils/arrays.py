"""Small NumPy helpers shared by the linear stage and the effect engine."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse


def chunks(n_rows: int, size: int = 32_768) -> Iterator[slice]:
    return (slice(start, min(start + size, n_rows)) for start in range(0, n_rows, size))


def subsample(rows: np.ndarray, size: int, seed: int) -> np.ndarray:
    return rows if len(rows) <= size else np.sort(np.random.default_rng(seed).choice(rows, size, replace=False))


def shuffle_within(codes: np.ndarray, seed: int) -> np.ndarray:
    """Give a permutation that moves rows only among those with the same code."""
    source = np.empty(len(codes), int)
    source[np.argsort(codes, kind="stable")] = np.lexsort((np.random.default_rng(seed).random(len(codes)), codes))
    return source


def indicator(codes: np.ndarray, n_levels: int | None = None) -> sparse.csr_matrix:
    """Give the one-hot matrix of `codes`, with an empty row for a negative code."""
    known = codes >= 0
    shape = (len(codes), int(codes.max(initial=-1)) + 1 if n_levels is None else n_levels)
    return sparse.csr_matrix((np.ones(known.sum(), np.float32), codes[known], np.append(0, known.cumsum())), shape)


def levels(codes: np.ndarray) -> list[tuple[int, Any]]:
    """Give each code with its rows: as a slice where they are consecutive, which saves a copy."""
    order = np.argsort(codes, kind="stable")
    present, starts = np.unique(codes[order], return_index=True)
    return [
        (int(code), slice(rows[0], rows[-1] + 1) if rows[-1] - rows[0] < len(rows) else rows)
        for code, rows in zip(present, np.split(order, starts[1:]), strict=False)
    ]


def column_dots(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    return np.einsum("ig,ig->g", left, right)


def level_means(values: np.ndarray, codes: np.ndarray, n_levels: int | None = None) -> np.ndarray:
    """Average the rows of each level; an empty level gives zeros."""
    members = indicator(codes, n_levels)
    return (members.T @ values) / np.maximum(members.getnnz(0), 1).astype(values.dtype)[:, None]


def demean(values: np.ndarray, codes: np.ndarray) -> np.ndarray:
    return values - level_means(values, codes)[codes]


def cross(*codes: np.ndarray) -> np.ndarray:
    """Number the combinations of several codes that occur."""
    combined = np.zeros(len(codes[0]), np.int64)
    for each in codes:
        inverse, levels = pd.factorize(np.asarray(each), sort=True)
        combined = pd.factorize(combined * len(levels) + inverse, sort=True)[0]
    return combined


def gram(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Give ``left.T @ right`` in float64, without a float64 copy of either."""
    total = np.zeros((left.shape[1], right.shape[1]))
    for rows in chunks(len(left)):
        total += left[rows].T.astype(np.float64) @ right[rows].astype(np.float64)
    return total


def whitener(covariance: np.ndarray, tolerance: float = 1e-6) -> np.ndarray:
    """Give W with ``W.T @ covariance @ W`` the identity, largest axes first and null ones dropped."""
    variance, axes = np.linalg.eigh(covariance)
    keep = np.flatnonzero(variance > max(tolerance * variance.max(initial=0), 1e-12))[::-1]
    return fix_signs(axes[:, keep]) / np.sqrt(variance[keep])


def fix_signs(axes: np.ndarray) -> np.ndarray:
    """Make each column's largest entry positive, so that results do not depend on the linear algebra library."""
    return axes * np.sign(axes[np.abs(axes).argmax(0), np.arange(axes.shape[1])]) if axes.size else axes


def pseudo_inverse(normal: np.ndarray, tolerance: float = 1e-8) -> np.ndarray:
    """Invert a Gram matrix whose columns may be redundant or differ in scale."""
    scale = np.sqrt(np.where(normal.diagonal() > 1e-10, normal.diagonal(), np.inf))
    root = whitener(normal / np.outer(scale, scale), tolerance) / scale[:, None]
    return root @ root.T


def regress(design: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Give least-squares coefficients."""
    return (pseudo_inverse(gram(design, design)) @ gram(design, values)).astype(np.float32)


def by_size(clusters: np.ndarray) -> np.ndarray:
    """Renumber clusters from the largest."""
    return np.argsort(np.argsort(-np.bincount(clusters), kind="stable"))[clusters]


def inverse_map(rows: np.ndarray, size: int) -> np.ndarray:
    """Give, for each number below `size`, its position in `rows`. Both use -1 for none."""
    position = np.full(size + 1, -1)
    position[rows] = np.arange(len(rows))
    return position[:-1]
