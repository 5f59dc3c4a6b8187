"""Gene expression counts, with a zero-inflated or plain negative binomial likelihood."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Literal

import numpy as np
from scipy import sparse

from simvi_mo.plugin import (
    AdditiveScale,
    InputError,
    Matrix,
    Modality,
    Target,
    column_moments,
    log_normalise,
    require_counts,
    row_totals,
)
from simvi_mo_rna.decoder import CountDecoder

if TYPE_CHECKING:
    from anndata import AnnData
    from torch import Tensor, nn


@dataclass(kw_only=True, eq=False)
class RNA(Modality):
    """Raw counts. Effects are in ``log1p``, a natural logarithm, of counts scaled to the median total.

    Parameters
    ----------
    layer, loss_weight
        As in `Modality`.
    likelihood
        ``"zinb"`` or ``"nb"``.
    zero_inflation
        One rate per ``"gene"``, or one per gene in each ``"cell"``, which doubles the decoder's cost.
    library_size
        The ``"observed"`` total, or a ``"latent"`` log-normal variable.
    n_top_genes
        Train on at most this many of the most variable genes; None for all.
    normalise_input
        Whether the encoder reads depth-normalised values, or plain ``log1p`` counts.
    warm_start
        Whether the decoder starts from the average cell, so that early steps learn differences, or from random weights.

    Examples
    --------
    >>> from simvi_mo_rna import RNA
    >>> modalities = {"rna": RNA(layer="counts", n_top_genes=2000)}  # for smo.fit
    """

    api_version = 1
    sparse_targets = True
    presets: ClassVar[dict[str, dict[str, Any]]] = {
        "paper": {"zero_inflation": "cell", "normalise_input": False, "warm_start": False, "n_top_genes": None}
    }

    likelihood: Literal["zinb", "nb"] = "zinb"
    zero_inflation: Literal["gene", "cell"] = "gene"
    library_size: Literal["observed", "latent"] = "observed"
    n_top_genes: int | None = 4000
    normalise_input: bool = True
    warm_start: bool = True

    def __post_init__(self) -> None:
        choices = {
            "likelihood": ("zinb", "nb"),
            "zero_inflation": ("gene", "cell"),
            "library_size": ("observed", "latent"),
        }
        for option, allowed in choices.items():
            if getattr(self, option) not in allowed:
                raise InputError(
                    f"{option}={getattr(self, option)!r} is unknown. Use {allowed[0]!r} or {allowed[1]!r}."
                )
        if self.n_top_genes is not None and self.n_top_genes < 2:
            raise InputError("n_top_genes must be at least 2, or None for all genes.")

    def validate(self, adata: AnnData) -> None:
        super().validate(adata)
        require_counts(self.matrix(adata))

    def fit(self, adata: AnnData, seed: int) -> None:
        counts = self.matrix(adata)
        totals = row_totals(counts)
        self.state["median_total"] = float(np.median(totals[totals > 0]))
        mean, variance = column_moments(log_normalise(counts, totals, self.state["median_total"]))
        genes = most_variable(mean, variance, self.n_top_genes)
        log_totals = np.log(np.maximum(row_totals(counts[:, genes]), 1))
        self.state |= {
            "genes": genes,
            # The floor keeps rarely seen genes from turning single counts into outliers.
            "input_scale": (1 / np.sqrt(variance[genes] + 0.3 * np.mean(variance[genes]) + 1e-8)).astype(np.float32),
            "mean_counts": column_moments(counts)[0][genes],
            "log_total_moments": [float(log_totals.mean()), float(log_totals.std()) + 1e-3],
        }

    def covariates(self, adata: AnnData) -> np.ndarray:
        return np.log1p(row_totals(self.matrix(adata)))[:, None]

    def encoder_input(self, adata: AnnData) -> Matrix:
        counts = self.matrix(adata)
        if not self.normalise_input:
            return self._selected(counts).log1p()
        values = self._selected(log_normalise(counts, row_totals(counts), self.state["median_total"]))
        values.data *= self.state["input_scale"][values.indices]
        return values

    def target(self, adata: AnnData) -> dict[str, Matrix]:
        return {"x": self._selected(self.matrix(adata))}

    def outcome(self, adata: AnnData, covariates: np.ndarray) -> Matrix:
        return log_normalise(self.matrix(adata), np.expm1(covariates[:, 0]), self.state["median_total"])

    def outcome_unit(self) -> str:
        return "ln(1 + normalised counts)"

    def additive_scale(self, covariates: np.ndarray) -> AdditiveScale:
        return AdditiveScale("log1p", size=np.expm1(covariates[:, 0]))

    def decoder(self, n_hidden: int) -> CountDecoder:
        return CountDecoder(
            n_hidden,
            self.state["mean_counts"],
            warm_start=self.warm_start,
            zero_inflation=self.zero_inflation if self.likelihood == "zinb" else None,
            library_prior=self.state["log_total_moments"] if self.library_size == "latent" else None,
        )

    def expected(self, decoder: nn.Module, hidden: Tensor, target: Target) -> np.ndarray:
        """Give the expected counts in a cell whose total is the geometric mean."""
        assert isinstance(decoder, CountDecoder)
        counts = np.full((len(hidden), len(self.features)), np.nan, np.float32)
        total = np.exp(self.state["log_total_moments"][0])
        counts[:, self.state["genes"]] = total * decoder.expected_shares(hidden).cpu().numpy()
        return counts

    def _selected(self, values: sparse.csr_matrix) -> sparse.csr_matrix:
        genes = self.state["genes"]
        return values if len(genes) == values.shape[1] else values[:, genes]


def most_variable(mean: np.ndarray, variance: np.ndarray, n_top: int | None) -> np.ndarray:
    """Pick the detected genes whose variance most exceeds that of genes with a similar mean."""
    detected = np.flatnonzero(mean > 0)
    if n_top is None or len(detected) <= n_top:
        return detected
    by_mean = detected[np.argsort(mean[detected], kind="stable")]
    log_mean, log_variance = np.log(mean[by_mean]), np.log(variance[by_mean] + 1e-12)
    bins = np.array_split(np.arange(len(by_mean)), min(50, len(by_mean) // 10 + 1))
    dispersion = log_variance - log_mean
    trend = np.interp(log_mean, [np.median(log_mean[b]) for b in bins], [np.median(dispersion[b]) for b in bins])
    # Weighted by the root mean, since a rare gene's variance is mostly chance.
    excess = (dispersion - trend) * np.sqrt(np.minimum(mean[by_mean], 0.1))
    return np.sort(by_mean[np.argsort(-excess, kind="stable")[:n_top]])
