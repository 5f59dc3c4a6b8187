"""Every cell as a short vector: each modality's principal components, side by side."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from simvi_mo._utils.decomposition import leading_components, project
from simvi_mo._utils.matrices import Matrix, column_moments


@dataclass
class Compression:
    """One modality's principal components, learned without looking at positions.

    Scores are in units of the median component. That is mostly noise, so a modality weighs by its signal and not by
    its width.
    """

    loadings: np.ndarray
    centre: np.ndarray
    #: Each component's variance, in those units.
    variance: np.ndarray
    covariate_mean: np.ndarray
    covariate_scale: np.ndarray

    @classmethod
    def fit(cls, inputs: Matrix, covariates: np.ndarray, n_components: int, seed: int) -> Compression:
        loadings, spread = leading_components(inputs, n_components, seed)
        varying = max(int((spread > 1e-3 * spread[0]).sum()), 1)
        unit = float(np.median(spread[:varying])) or 1.0
        loadings = loadings[:, :varying] / unit
        centre = (column_moments(inputs)[0] @ loadings).astype(np.float32)
        scale = np.where(covariates.std(0) > 1e-4, covariates.std(0), np.inf)
        return cls(loadings, centre, (spread[:varying] / unit) ** 2, covariates.mean(0), scale)

    def scores(self, inputs: Matrix) -> np.ndarray:
        return project(inputs, self.loadings) - self.centre

    def standardise(self, covariates: np.ndarray) -> np.ndarray:
        return np.nan_to_num(((covariates - self.covariate_mean) / self.covariate_scale).clip(-4, 4)).astype(np.float32)


def signal_weights(variance: np.ndarray) -> np.ndarray:
    """Weigh components for clustering: those near the noise level would only blur distances."""
    weights = np.maximum(1 - 1 / np.maximum(variance, 1e-6), 0.1) if len(variance) > 8 else np.ones_like(variance)
    return np.sqrt(weights)


@dataclass
class ComponentScores:
    """Cells × components, zero where a modality is missing."""

    scores: np.ndarray
    #: The modality of each column of `scores`, counted from 0.
    owner: np.ndarray
    #: The variance of each column, in units of its modality's median component.
    variance: np.ndarray
    #: Cells × modalities.
    observed: np.ndarray
    #: Standardised nuisance variables, one matrix per modality.
    covariates: list[np.ndarray]

    def __getitem__(self, rows: slice | np.ndarray) -> ComponentScores:
        covariates = [each[rows] for each in self.covariates]
        return replace(self, scores=self.scores[rows], observed=self.observed[rows], covariates=covariates)

    def completed(self, typical: np.ndarray) -> np.ndarray:
        """Give the scores, with those of `typical` where a modality is missing."""
        return np.where(self.mask, self.scores, typical)

    def columns(self, modality: int) -> slice:
        return slice(*np.searchsorted(self.owner, [modality, modality + 1]))

    @property
    def mask(self) -> np.ndarray:
        return self.observed[:, self.owner]
