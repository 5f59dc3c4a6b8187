"""Gaussian mixtures whose components share one covariance, fitted from many starts at once."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from simvi_mo._utils.arrays import chunks

#: How far the covariance is drawn towards a sphere. Unshrunk, faint axes such as what is left of a batch count as
#: much as the main ones.
_SHRINKAGE = 0.35
#: Labels change little after these: first of k-means, then of expectation maximisation.
_LLOYD_STEPS, _EM_STEPS = 8, 20


@dataclass(frozen=True)
class Mixtures:
    """Several fits, each as its linear discriminant."""

    #: Fits × components × dimensions, and fits × components × 1.
    slopes: Tensor
    intercepts: Tensor
    #: Per point, up to a constant that fits to the same points share.
    log_likelihood: Tensor

    @classmethod
    def fit(cls, samples: np.ndarray, n_components: int, seed: int) -> Mixtures:
        """Fit one mixture to each of `samples`, which is fits × points × dimensions."""
        points = torch.tensor(samples, dtype=torch.float32)
        n_points, n_dimensions = points.shape[1:]
        sphere, moments = torch.eye(n_dimensions, dtype=points.dtype), points.mT @ points / n_points
        floor = 1e-5 * moments.diagonal(dim1=1, dim2=2).mean() + 1e-12
        means = _spread_starts(points, n_components, seed)
        for _ in range(_LLOYD_STEPS):
            nearness = torch.baddbmm(-0.5 * means.square().sum(2, keepdim=True), means, points.mT)
            shares = (nearness == nearness.amax(1, keepdim=True)).float()
            means = shares @ points / shares.sum(2, keepdim=True).clamp_min(1)
        for _ in range(_EM_STEPS):
            sizes = shares.sum(2, keepdim=True) + 1e-6
            means = shares @ points / sizes
            within = moments - (means * sizes).mT @ means / n_points
            average = within.diagonal(dim1=1, dim2=2).mean(1)[:, None, None]
            covariance = (1 - _SHRINKAGE) * within + (_SHRINKAGE * average + floor) * sphere
            slopes = torch.linalg.solve(covariance, means.mT).mT
            intercepts = (sizes / n_points).log() - 0.5 * (means * slopes).sum(2, keepdim=True)
            scores = torch.baddbmm(intercepts, slopes, points.mT)
            # The floor avoids denormal numbers, which are slow.
            shares = (scores - scores.amax(1, keepdim=True)).clamp_min_(-30).exp_()
            shares /= shares.sum(1, keepdim=True)
        spread = covariance.logdet() + torch.linalg.solve(covariance, moments).diagonal(dim1=1, dim2=2).sum(1)
        return cls(slopes, intercepts, scores.logsumexp(1).mean(1) - 0.5 * spread)

    def best(self, n_starts: int) -> Mixtures:
        """Keep the likeliest of each `n_starts` consecutive fits."""
        by_sample = self.log_likelihood.view(-1, n_starts)
        kept = by_sample.argmax(1) + n_starts * torch.arange(len(by_sample))
        return Mixtures(self.slopes[kept], self.intercepts[kept], self.log_likelihood[kept])

    def labels(self, points: np.ndarray) -> np.ndarray:
        """Give fits × points: each point's likeliest component."""
        parts = (torch.tensor(points[rows], dtype=torch.float32) for rows in chunks(len(points)))
        return np.hstack([(part @ self.slopes.mT + self.intercepts.mT).argmax(2).numpy() for part in parts])


def _spread_starts(points: Tensor, count: int, seed: int) -> Tensor:
    """Draw starting means as k-means++ does."""
    draws = torch.from_numpy(np.random.default_rng(seed).random((count, len(points), 1), np.float32))
    lengths, each = points.square().sum(2), torch.arange(len(points))
    chance, means = torch.ones_like(lengths), []
    for draw in draws:
        running = chance.cumsum(1)
        means.append(points[each, torch.searchsorted(running, draw * running[:, -1:])[:, 0]])
        distance = lengths - 2 * (points @ means[-1][:, :, None])[:, :, 0] + means[-1].square().sum(1, keepdim=True)
        chance = (distance if len(means) == 1 else torch.minimum(chance, distance)).clamp_min(0)
    return torch.stack(means, 1)
