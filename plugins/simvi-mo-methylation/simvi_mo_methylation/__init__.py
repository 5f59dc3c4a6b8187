"""DNA methylation: methylated reads out of covered reads, with a beta-binomial likelihood."""

from dataclasses import dataclass

import numpy as np
import torch
from anndata import AnnData
from pyro.distributions import BetaBinomial
from scipy import sparse
from torch import Tensor, nn

from simvi_mo.plugin import InputError, Matrix, Modality, Target, row_totals

# How alike two reads of one cell and region are taken to be, when weighting the encoder's input.
_READ_CORRELATION = 0.1


@dataclass(kw_only=True, eq=False)
class Methylation(Modality):
    """Read counts by region. Effects are estimated on the methylated fraction of the entries that have reads.

    Parameters
    ----------
    layer
        The layer of methylated reads, or None for ``X``.
    coverage_layer
        The layer of all reads. Where it is zero, the entry is unobserved.
    """

    api_version = 1

    coverage_layer: str = "coverage"

    def layers(self) -> list[str | None]:
        return [self.layer, self.coverage_layer]

    def reads(self, adata: AnnData) -> tuple[sparse.csr_matrix, sparse.csr_matrix]:
        """Give the methylated and the covered reads."""
        return self.matrix(adata), self.matrix(adata, self.coverage_layer)

    def validate(self, adata: AnnData) -> None:
        methylated, covered = self.reads(adata)
        values = np.concatenate([methylated.data, covered.data])
        if not np.isfinite(values).all() or (values < 0).any() or (values % 1).any():
            raise InputError(
                "Methylation needs whole read counts, not fractions or NaN. Use 0 where there are no reads."
            )
        if (methylated > covered).nnz:
            raise InputError(
                f"Some entries have more methylated reads than layers[{self.coverage_layer!r}] has reads. "
                "That layer must count all reads, methylated or not."
            )

    def fit(self, adata: AnnData, seed: int) -> None:
        methylated, covered = (np.asarray(reads.sum(0)).ravel() for reads in self.reads(adata))
        self.state["mean_fraction"] = ((methylated + 1) / (covered + 2)).astype(np.float32)

    def covariates(self, adata: AnnData) -> np.ndarray:
        return np.log1p(row_totals(self.matrix(adata, self.coverage_layer)))[:, None]

    def encoder_input(self, adata: AnnData) -> Matrix:
        """Give Pearson residuals, so that an unobserved entry reads as average and not as unmethylated."""
        methylated, covered = self.reads(adata)
        fraction, reads = self.state["mean_fraction"][covered.indices], covered.data
        # The floor keeps one odd read in a nearly constant region from becoming an outlier.
        variance = reads * np.maximum(fraction * (1 - fraction), 0.05) * (1 + (reads - 1) * _READ_CORRELATION)
        expected, weights = covered.copy(), covered.copy()
        expected.data, weights.data = reads * fraction, variance**-0.5
        return (methylated - expected).multiply(weights).tocsr()

    def target(self, adata: AnnData) -> dict[str, Matrix]:
        methylated, covered = self.reads(adata)
        return {"x": methylated, "coverage": covered}

    def outcome(self, adata: AnnData, covariates: np.ndarray) -> Matrix:
        methylated, covered = (reads.toarray() for reads in self.reads(adata))
        return np.divide(methylated, covered, out=np.full_like(methylated, np.nan), where=covered > 0)

    def decoder(self, n_hidden: int) -> nn.Module:
        return BetaBinomialDecoder(n_hidden, self.state["mean_fraction"])

    def expected(self, decoder: nn.Module, hidden: Tensor, target: Target) -> np.ndarray:
        """Give the methylated fraction, which is the mean of a single read."""
        return decoder(hidden, {"coverage": hidden.new_ones(1)}).mean.cpu().numpy()


class BetaBinomialDecoder(nn.Module):
    """A methylated fraction for each cell and region, and a concentration for each region."""

    def __init__(self, n_hidden: int, mean_fraction: np.ndarray) -> None:
        super().__init__()
        self.logits = nn.Linear(n_hidden, len(mean_fraction))
        with torch.no_grad():
            self.logits.weight.mul_(0.1)
            self.logits.bias.copy_(torch.tensor(mean_fraction).logit(1e-4))
        self.log_concentration = nn.Parameter(torch.full((len(mean_fraction),), 2.0))

    def forward(self, hidden: Tensor, target: Target) -> BetaBinomial:
        logits, concentration = self.logits(hidden).clamp(-12, 12), self.log_concentration.clamp(-4, 7).exp()
        # An entry without reads has probability 1, so it needs no mask.
        return BetaBinomial(
            concentration * logits.sigmoid(), concentration * (-logits).sigmoid(), target["coverage"], False
        )
