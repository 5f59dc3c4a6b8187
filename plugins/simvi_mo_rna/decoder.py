"""From the shared hidden layer to each cell's count likelihood."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributions import Normal, kl_divergence

from simvi_mo.plugin import Target
from simvi_mo_rna.likelihood import count_log_prob


class CountDecoder(nn.Module):
    """Softmax gene shares, a dispersion per gene, and optional zero inflation and latent library size."""

    def __init__(
        self,
        n_hidden: int,
        mean_counts: np.ndarray,
        *,
        warm_start: bool,
        zero_inflation: str | None,
        library_prior: Sequence[float] | None,
    ) -> None:
        super().__init__()
        n_genes = len(mean_counts)
        self.shares = nn.Linear(n_hidden, n_genes)
        if warm_start:
            with torch.no_grad():
                self.shares.weight.mul_(0.1)
                self.shares.bias.copy_(torch.tensor(np.log(mean_counts / mean_counts.mean())))
        self.log_theta = nn.Parameter(torch.ones(n_genes) if warm_start else torch.randn(n_genes))
        self.gene_gate = nn.Parameter(torch.full((n_genes,), -3.0 * warm_start)) if zero_inflation else None
        self.cell_gate = nn.Linear(n_hidden, n_genes, bias=False) if zero_inflation == "cell" else None
        self.library_prior = library_prior
        if library_prior:
            self.library_posterior = nn.Linear(n_hidden, 2)
            nn.init.zeros_(self.library_posterior.weight)

    def forward(self, hidden: Tensor, target: Target) -> Tensor:
        counts = target["x"]
        totals = hidden.new_zeros(len(hidden)).scatter_add_(0, counts.indices()[0], counts.values())
        log_library, library_kl = self._library(hidden, totals.clamp_min(1e-3).log())
        log_theta = self.log_theta.clamp(-8, 9)
        return count_log_prob(counts, self.shares(hidden), log_library, log_theta, self._gate(hidden)) - library_kl

    def expected_shares(self, hidden: Tensor) -> Tensor:
        """Give each gene's expected share of a cell's counts, extra zeros included."""
        gate = self._gate(hidden)
        return (self.shares(hidden) - (0 if gate is None else nn.functional.softplus(gate))).softmax(1)

    def _gate(self, hidden: Tensor) -> Tensor | None:
        return self.gene_gate if self.cell_gate is None else self.cell_gate(hidden) + self.gene_gate

    def _library(self, hidden: Tensor, log_totals: Tensor) -> tuple[Tensor, Tensor | float]:
        if not self.library_prior:
            return log_totals, 0.0
        shift, log_scale = self.library_posterior(hidden).clamp(-3, 3).unbind(1)
        posterior = Normal(log_totals + 0.1 * shift, (log_scale - 0.5 * log_totals.clamp_min(0)).exp(), False)
        mean, spread = hidden.new_tensor(self.library_prior).unbind()
        prior = Normal(mean, spread, validate_args=False)
        return posterior.rsample() if self.training else posterior.loc, kl_divergence(posterior, prior)
