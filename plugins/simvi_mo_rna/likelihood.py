"""Softmax and the (zero-inflated) negative binomial in one function, with its gradient written out.

Every entry is first scored as a zero, in a few dense in-place passes. Only the non-zero counts are then corrected,
and only they need lgamma. With r = mean / theta, an NB zero has log-probability a = -theta * log1p(r).
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import softplus

#: Nearly all counts are whole and at most this, and get their gamma functions from a table by gene.
_TABULATED = 16


def count_log_prob(
    counts: Tensor, logits: Tensor, log_library: Tensor, log_theta: Tensor, gate: Tensor | None
) -> Tensor:
    """Give each cell's log-probability of `counts`, a coalesced COO tensor.

    The mean is ``exp(log_library) * softmax(logits)``. `gate` holds the log-odds of an extra zero, by gene or by
    cell and gene, or is None for a plain negative binomial.
    """
    if gate is None:
        return _CountLogProb.apply(counts, logits, log_library, log_theta, None)
    gate = gate.clamp(-30, 30)
    return _CountLogProb.apply(counts, logits, log_library, log_theta, gate) - softplus(gate).sum(-1)


def _gamma_terms(x: Tensor, gene: Tensor, theta: Tensor) -> tuple[Tensor, Tensor]:
    """Give log Γ(x + θ) − log Γ(θ) − log Γ(x + 1), and its derivative by θ."""
    steps = torch.arange(_TABULATED, dtype=x.dtype, device=x.device)[:, None]
    tables, listed = ((theta + steps).div_(steps + 1).log_(), (theta + steps).reciprocal_()), x.clamp(1, _TABULATED)
    entry = (listed.floor_().long() - 1).mul_(len(theta)).add_(gene)
    value, slope = (table.cumsum(0).view(-1).index_select(0, entry) for table in tables)
    others = (listed != x).nonzero()[:, 0]
    x, theta = x[others], theta[gene[others]]
    value[others] = (x + theta).lgamma() - theta.lgamma() - (x + 1).lgamma()
    slope[others] = (x + theta).digamma() - theta.digamma()
    return value, slope


class _CountLogProb(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, counts: Tensor, logits: Tensor, log_library: Tensor, log_theta: Tensor, gate: Tensor | None
    ) -> Tensor:
        (cell, gene), x = counts.indices(), counts.values()
        flat = cell * logits.shape[1] + gene
        theta = log_theta.exp()
        share = logits.softmax(1)
        ratio = (share * log_library.exp()[:, None]).div_(theta)
        zero = ratio.log1p().mul_(-theta)

        if gate is None:
            from_counts, log_prob = None, zero.sum(1)
        else:
            # The floor avoids denormal numbers, which are slow.
            from_counts = zero.clamp_min(-60).exp_()
            either = from_counts + gate.exp()
            from_counts.div_(either).view(-1).scatter_(0, flat, 1.0)
            either.log_().view(-1).scatter_(0, flat, zero.view(-1).index_select(0, flat))
            log_prob = either.sum(1)

        chance = ratio.div_(ratio + 1)
        chance_at = chance.view(-1).index_select(0, flat)
        log_coefficient, digammas = _gamma_terms(x, gene, theta)
        at_counts = log_coefficient.addcmul_(x, chance_at.clamp_min(1e-30).log_())
        ctx.save_for_backward(cell, gene, flat, x, theta, share, zero, from_counts, chance, chance_at, digammas)
        ctx.gate_by_cell = gate is not None and gate.ndim == 2
        return log_prob.scatter_add_(0, cell, at_counts)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        cell, gene, flat, x, theta, share, zero, from_counts, chance, chance_at, digammas = ctx.saved_tensors
        upstream_at = upstream.index_select(0, cell)
        weight = upstream[:, None] if from_counts is None else from_counts * upstream[:, None]

        by_log_ratio = (chance * weight).mul_(-theta)
        by_log_ratio.view(-1).scatter_(0, flat, upstream_at * (x - (x + theta.index_select(0, gene)) * chance_at))
        by_log_theta = torch.zeros_like(theta).scatter_add_(0, gene, digammas * upstream_at) * theta
        by_log_theta += (zero * weight).sum(0) - by_log_ratio.sum(0)
        by_library = by_log_ratio.sum(1)
        by_logits = by_log_ratio.addcmul_(share, by_library[:, None], value=-1)

        by_gate = None
        if from_counts is not None:
            by_gate = upstream[:, None] - weight if ctx.gate_by_cell else upstream.sum() - weight.sum(0)
        return None, by_logits, by_library, by_log_theta, by_gate
