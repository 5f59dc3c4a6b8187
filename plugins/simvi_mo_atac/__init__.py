"""Chromatin accessibility: TF-IDF and latent semantic indexing, with a Gaussian likelihood on the components."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from simvi_mo.plugin import (
    AdditiveScale,
    GaussianDecoder,
    InputError,
    Matrix,
    Modality,
    Target,
    fit_lsi,
    log_normalise,
    project,
    require_counts,
    row_totals,
    tf_idf,
)

if TYPE_CHECKING:
    from anndata import AnnData
    from torch import Tensor, nn


@dataclass(kw_only=True, eq=False)
class ATAC(Modality):
    """Peak counts, raw or binarised. Writes the LSI components to the modality's ``obsm["X_lsi"]``.

    Effects on peaks are in ``log1p``, a natural logarithm, of counts scaled to the median total. ``X_lsi``, and effects
    on it, are in standard deviations of the median component.

    Parameters
    ----------
    layer, loss_weight
        As in `Modality`.
    n_components
        LSI components. None is dropped: depth is adjusted for as a covariate.

    Examples
    --------
    >>> from simvi_mo_atac import ATAC
    >>> modalities = {"atac": ATAC(n_components=30)}  # for smo.fit
    """

    api_version = 1

    n_components: int = 50

    def __post_init__(self) -> None:
        if self.n_components < 2:
            raise InputError("n_components must be at least 2.")

    def validate(self, adata: AnnData) -> None:
        super().validate(adata)
        require_counts(self.matrix(adata))

    def fit(self, adata: AnnData, seed: int) -> None:
        counts = self.matrix(adata)
        totals = row_totals(counts)
        idf, loadings, scores = fit_lsi(counts, self.n_components, seed)
        # In units of the median component, which is mostly noise.
        scale = float(np.median(scores.std(0))) or 1.0
        median_total, centred = float(np.median(totals[totals > 0])), scores - scores.mean(0)
        # Sums over cells of each peak's scaled count, and of its products with the components.
        weighted = np.column_stack([np.ones(len(totals)), centred]) * median_total / np.maximum(totals, 1e-6)[:, None]
        sums = project(counts.T, weighted)
        variance = (loadings @ (centred.T @ centred) * loadings).sum(1)
        self.state = {
            "median_total": median_total,
            "count_mean": sums[:, 0] / len(totals),
            "count_slope": scale**2 * (sums[:, 1:] * loadings).sum(1) / np.where(variance > 1e-12, variance, np.inf),
            "idf": idf,
            "loadings": loadings / scale,
            "centre": scores.mean(0) / scale,
        }

    def lsi(self, adata: AnnData) -> np.ndarray:
        """Project cells onto the fitted components."""
        return project(tf_idf(self.matrix(adata), self.state["idf"]), self.state["loadings"]) - self.state["centre"]

    def covariates(self, adata: AnnData) -> np.ndarray:
        return np.log1p(row_totals(self.matrix(adata)))[:, None]

    def encoder_input(self, adata: AnnData) -> Matrix:
        return self.lsi(adata)

    def target(self, adata: AnnData) -> dict[str, Matrix]:
        return {"x": self.lsi(adata)}

    def outcome(self, adata: AnnData, covariates: np.ndarray) -> Matrix:
        return log_normalise(self.matrix(adata), np.expm1(covariates[:, 0]), self.state["median_total"])

    def outcome_unit(self) -> str:
        return "ln(1 + normalised counts)"

    def additive_scale(self, covariates: np.ndarray) -> AdditiveScale:
        return AdditiveScale("log1p", size=np.expm1(covariates[:, 0]))

    def representations(self, adata: AnnData) -> dict[str, np.ndarray]:
        return {"X_lsi": self.lsi(adata)}

    def decoder(self, n_hidden: int) -> GaussianDecoder:
        return GaussianDecoder(n_hidden, len(self.state["centre"]), min_scale=0.7)

    def expected(self, decoder: nn.Module, hidden: Tensor, target: Target) -> np.ndarray:
        """Give counts at the median total, from each peak's line on the TF-IDF that the decoded components restore."""
        if "count_slope" not in self.state:
            raise InputError("Release 0.1.0 did not learn how counts follow from the components. Fit the model again.")
        restored = decoder(hidden, target).mean.cpu().numpy() @ self.state["loadings"].T
        return (self.state["count_mean"] + self.state["count_slope"] * restored).clip(0)
