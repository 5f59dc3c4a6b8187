"""Coefficients of the effect model, as (classes, then moderators) × directions × features."""

from __future__ import annotations

import numpy as np

from simvi_mo._utils.arrays import pseudo_inverse
from simvi_mo.effects.design import Design, Moments

#: Shrinkage stops here, so that a weak effect keeps its pattern.
_LEAST_KEPT = 0.02
#: Classes' sizes of one effect are expected to differ by at least this share.
_LEAST_SPREAD = 0.3


def joint(design: Design, moments: Moments) -> np.ndarray:
    """Solve the paper's equation 16."""
    coefficients = pseudo_inverse(design.basis_grams[0], 1e-7) @ moments.on_basis
    return coefficients.reshape(-1, design.basis.treatment.shape[1], coefficients.shape[1])


def individual(design: Design, moments: Moments) -> tuple[np.ndarray, np.ndarray]:
    """Fit each archetype on its own. Also give the most that any one of them explains."""
    n_archetypes, n_features = design.basis.treatment.shape[1], moments.on_basis.shape[1]
    own = [slice(index, None, n_archetypes) for index in range(n_archetypes)]
    solved = [pseudo_inverse(design.basis_grams[0][rows, rows], 1e-7) @ moments.on_basis[rows] for rows in own]
    coefficients = np.stack(solved, 1)
    return coefficients, (coefficients * moments.on_basis.reshape(-1, n_archetypes, n_features)).sum(0).max(0)


def shrunk(design: Design, moments: Moments, n_leading: int) -> np.ndarray:
    """Fit one direction with a size per class, then what clearly remains. Each feature sets its own shrinkage.

    Slopes are pooled in units of each class's noise: a gene barely expressed in a class barely responds there.
    """
    noise = design.noise(moments)
    spread, grams = np.sqrt(noise)[:, None], design.class_grams.astype(np.float32)
    scores = moments.by_class / spread
    direction, sizes = _one_direction(scores, grams, n_leading)
    slopes = sizes[:, None] * direction
    slopes += _remainder(scores - grams @ slopes, grams)
    slopes, direction = design.rotation @ (slopes * spread), design.rotation @ direction
    return np.concatenate([slopes, _along_moderators(design, moments, slopes, direction)])


def _kept(chi_square: np.ndarray, degrees: float | np.ndarray) -> np.ndarray:
    """Give the James–Stein share of an estimate to keep."""
    return np.maximum(1 - degrees / (chi_square + 1e-12), _LEAST_KEPT)


def _one_direction(scores: np.ndarray, grams: np.ndarray, n_leading: int) -> tuple[np.ndarray, np.ndarray]:
    share = np.einsum("cjj->c", grams)[:, None] / np.einsum("cjj->", grams)
    live = np.einsum("cjj->j", grams) > 0
    leading = np.arange(len(live)) < n_leading
    sizes = np.ones_like(scores[:, 0])
    for _ in range(3):
        pooled = np.einsum("cg,cjg->jg", sizes, scores) / np.sqrt((share * sizes**2).sum(0) + 1e-20)
        direction = np.zeros_like(pooled)
        # Few features follow the later directions, so those must clear a higher bar.
        for block, margin in ((leading & live, 1), (~leading & live, 1.5)):
            direction[block] = pooled[block] * _kept(np.square(pooled[block]).sum(0), margin * float(block.sum()))
        length = np.linalg.norm(direction, axis=0) + 1e-20
        direction /= length
        information = np.einsum("cjg,jg->cg", grams @ direction, direction) + 1e-12
        along = np.einsum("cjg,jg->cg", scores, direction)
        common = along.sum(0) / information.sum(0)
        misfit = along - information * common
        excess = (misfit**2 / information).sum(0) - float(np.count_nonzero(share) - 1)
        variance = np.maximum(excess / np.maximum(1 - (information**2).sum(0), 0.1), (_LEAST_SPREAD * common) ** 2)
        sizes = common + variance * misfit / (variance * information + 1)
    return direction, sizes * np.minimum(length / (np.abs((pooled * direction).sum(0)) + 1e-20), 1)


def _remainder(scores: np.ndarray, grams: np.ndarray) -> np.ndarray:
    information, axes = np.linalg.eigh(grams)
    informed = information > 1e-6
    rotated = (axes.transpose(0, 2, 1) @ scores) * informed[:, :, None]
    chi_square = (rotated**2 / np.maximum(information, 1e-6)[:, :, None]).sum((0, 1))
    degrees = float(informed.sum())
    variance = np.maximum(chi_square - degrees - (2 * degrees) ** 0.5, 0) / information.sum()
    return axes @ (rotated * variance / (information.clip(0)[:, :, None] * variance + 1))


def _along_moderators(design: Design, moments: Moments, slopes: np.ndarray, direction: np.ndarray) -> np.ndarray:
    n_directions, n_features = direction.shape
    grams = design.basis_grams.astype(np.float32)
    left = moments.on_basis[n_directions:] - np.tensordot(
        grams[:, n_directions:, :n_directions], slopes, ([0, 2], [0, 1])
    )
    along = (left.reshape(-1, n_directions, n_features) * direction).sum(1)
    n_moderators = len(along)
    products = grams.sum(0)[n_directions:, n_directions:].reshape((n_moderators, n_directions) * 2)
    information = (np.einsum("mjmk->mjk", products) @ direction * direction).sum(1) + 1e-12
    noise = moments.squares.sum(0) / design.class_sizes.sum() + 1e-30
    kept = _kept((along**2 / information).sum(0) / noise, 1.5 * n_moderators)
    return (kept * along / information)[:, None] * direction
