"""Test that a feature's effect is zero in every cell.

Each direction of the treatment gets a score, in all cells and in each class. A score must be large against both
a robust and a model-based variance, since the first is noisy and the second ignores dependence and skew. The p-values
are joined by the Cauchy combination, which holds however they depend on each other.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from scipy import special

from simvi_mo.effects.design import Design, Moments

#: Weights of the leading directions together, singly and by class, then of the others singly and by class.
_WEIGHTS = (0.3, 0.3, 0.2, 0.15, 0.05)


@dataclass
class Tests:
    pvalues: np.ndarray
    #: By how much spatial dependence inflates each feature's variances; at least 1.
    dependence: np.ndarray


def score_tests(design: Design, moments: Moments, inflation: np.ndarray, n_leading: int) -> Tests:
    """`inflation`, directions × 1, multiplies the variances. The first `n_leading` directions weigh most."""
    live = design.live
    leading = (np.arange(len(live)) < n_leading)[live]
    scores, inflation = moments.by_class.sum(0), inflation[live]
    class_variance = np.einsum("cjj->cj", design.class_grams)[:, live, None] * design.noise(moments)[:, None]
    model = class_variance.sum(0)

    leverage = np.einsum("bjj->bj", design.block_grams)[:, live].clip(0, 0.99)
    robust = np.zeros_like(model)
    for sums, products, own in zip(moments.by_block, design.block_grams.astype(np.float32), leverage, strict=True):
        robust += np.square(sums - products @ scores)[live] / (1 - own[:, None])
    degrees = np.maximum(1 / np.square(leverage).sum(0) - 1, 1)[:, None]  # Satterthwaite
    # A pooled figure, as one class has too few cells in a block for its own.
    dependence = np.maximum((degrees * robust / model).sum(0) / degrees.sum(), 1)

    statistic = -np.abs(scores[live]) / np.sqrt(inflation)
    by_robust = special.stdtr(degrees, statistic / np.sqrt(robust + 1e-6 * model))
    single = np.maximum(2 * np.maximum(by_robust, special.ndtr(statistic / np.sqrt(model))), 1e-300)
    together = special.chdtrc(max(leading.sum(), 1), np.square(special.ndtri(single[leading] / 2)).sum(0))
    class_variance = np.maximum(class_variance, moments.weighted_squares[:, live]) * (inflation * dependence)
    by_class = 2 * special.ndtr(-np.abs(moments.by_class[:, live]) / np.sqrt(class_variance + 1e-300))
    share = design.class_sizes / design.class_sizes.sum()
    pooled = np.einsum("c,cjg->jg", share, _cauchy(by_class))

    parts = [_cauchy(together[None])[: int(leading.any())], _cauchy(single[leading]), pooled[leading]]
    parts += [_cauchy(single[~leading]), pooled[~leading]]
    used = [(weight, part.mean(0)) for weight, part in zip(_WEIGHTS, parts, strict=True) if len(part)]
    combined = sum(weight * part for weight, part in used) / sum(weight for weight, _ in used)
    return Tests(np.arctan2(1, combined) / np.pi, dependence)


def _cauchy(pvalues: np.ndarray) -> np.ndarray:
    # The cap keeps one p-value near 1 from outvoting a small one.
    return 1 / np.tan(np.pi * np.clip(pvalues, 1e-300, 0.99))
