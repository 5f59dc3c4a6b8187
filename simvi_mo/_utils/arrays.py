"""Chunks and samples of rows, integer codes of levels, and small linear algebra."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from simvi_mo._utils.threads import in_threads

#: A piece of work that repays a thread, and whose float64 copy stays in the cache.
_GRAM_VALUES = 1_000_000


def chunks(n_rows: int, size: int = 32_768) -> Iterator[slice]:
    return (slice(start, min(start + size, n_rows)) for start in range(0, n_rows, size))


def by_chunks(
    work: Callable[[slice], np.ndarray], n_rows: int, size: int = 8192, order: np.ndarray | None = None
) -> np.ndarray:
    """Stack what `work` gives for each chunk of rows, in threads. With `order`, row i goes to ``order[i]``."""
    parts = list(chunks(n_rows, size)) or [slice(0, 0)]
    for rows, part in zip(parts, in_threads(work, parts), strict=True):
        if not rows.start:
            stacked = np.empty((n_rows, *part.shape[1:]), part.dtype)
        stacked[rows if order is None else order[rows]] = part
    return stacked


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


def by_level(columns: np.ndarray, codes: np.ndarray) -> sparse.csr_matrix:
    """Give each level of `codes` its own copy of the columns, which is zero in the other levels' rows."""
    n_rows, width = columns.shape
    layout = (codes[:, None].astype(np.int64) * width + np.arange(width)).ravel(), np.arange(n_rows + 1) * width
    return sparse.csr_matrix((columns.ravel(), *layout), (n_rows, (int(codes.max(initial=-1)) + 1) * width))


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
    for at, each in enumerate(codes):
        inverse, n_levels = _numbered(np.asarray(each))
        combined = _numbered(combined * n_levels + inverse)[0] if at else inverse
    return combined


def _numbered(values: np.ndarray) -> tuple[np.ndarray, int]:
    """Give each value's rank among the distinct ones, and their number. Small integers need no hashing for that."""
    if values.dtype.kind in "bi" and len(values) and int(values.max()) - int(values.min()) < 8 * len(values):
        shifted = values.astype(np.int64) - int(values.min())
        present = np.zeros(shifted.max() + 1, bool)
        present[shifted] = True
        return (present.cumsum() - 1)[shifted], int(present.sum())
    ranks, distinct = pd.factorize(values, sort=True)
    return ranks, len(distinct)


def gram(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Give ``left.T @ right`` in float64, without a float64 copy of either."""

    def of_rows(rows: slice) -> np.ndarray:
        own = left[rows].astype(np.float64)
        # Given one array twice, BLAS computes half of the result.
        return own.T @ (own if right is left else right[rows].astype(np.float64))

    size = max(_GRAM_VALUES // (left.shape[1] + right.shape[1] + 1), 4096)
    return sum(in_threads(of_rows, chunks(len(left), size)), np.zeros((left.shape[1], right.shape[1])))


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
