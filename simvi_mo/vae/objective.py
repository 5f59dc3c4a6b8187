"""The loss: a weighted evidence lower bound, a penalty on the intrinsic embedding, and three supervised terms.

Those are for the anchor, the response and any labels. docs/model.md describes them.
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from simvi_mo.vae.batches import Batch
from simvi_mo.vae.network import Network

PENALTY_WEIGHTS = {"within_group": 15.0, "mmd": 1000.0, "mi": 5.0}
_LABEL_WEIGHT = 5.0
#: A predicted response has a fraction of the unit variance of a response direction. This puts the two on a par.
_NONLINEAR_WEIGHT = 5.0


@dataclass
class Loss:
    """Means per cell."""

    total: Tensor
    #: The negative log-likelihood of each modality.
    reconstruction: Tensor
    intrinsic_kl: Tensor
    spatial_kl: Tensor
    penalty: Tensor


def objective(network: Network, batch: Batch, weights: Tensor, ramp: float, permutation_rate: float) -> Loss:
    """Score one batch. `weights` are the modalities'; `ramp` scales the KL terms and the penalty."""
    config = network.config
    intrinsic, spatial, _ = network.encode(batch, permutation_rate)
    z, s = intrinsic.draw(), spatial.draw()
    reconstruction = -network.log_likelihoods(batch, z, s).mean(0)
    prior_mean = network.prior_mean(batch)
    intrinsic_kl, spatial_kl = intrinsic.kl(prior_mean).mean(), spatial.kl().mean()
    predicted = None if network.response is None else network.response(spatial.mean)

    if config.penalty == "within_group":
        within = _without_level_means(intrinsic.mean, batch.group)
        penalty = explained_variance(within, batch.response) / max(batch.response.shape[1], 1)
        if predicted is not None:
            penalty = penalty + _NONLINEAR_WEIGHT * explained_variance(within, _nonlinear(predicted.detach(), batch))
    elif config.penalty == "mmd":
        joint = torch.cat([z, s.detach()], 1)
        penalty = mmd(joint, torch.randn_like(joint))
    else:
        penalty = 2 * mutual_information(z, s.detach())

    penalty_weight = PENALTY_WEIGHTS[config.penalty] if config.penalty_weight is None else config.penalty_weight
    regulariser = config.intrinsic_kl_weight * intrinsic_kl + config.spatial_kl_weight * spatial_kl
    total = reconstruction @ weights + ramp * (regulariser + penalty_weight * penalty)
    if config.anchor_weight:
        # A fixed map from z, so that distances in it follow the anchor's.
        restored = z[:, : batch.anchor.shape[1]] + network.anchor(s)
        total = total + config.anchor_weight * 0.5 * (restored - batch.anchor).square().sum(1).mean()
    if predicted is not None:
        # The likelihood alone would leave a response to the intrinsic encoder, which sees the cell.
        unexplained = (predicted - batch.deviation).square().sum(1).mean()
        total = total + config.response_weight * 0.5 * unexplained
    if network.classifier is not None:
        misfit = cross_entropy(network.classifier(z), batch.label, ignore_index=-1, reduction="sum")
        total = total + _LABEL_WEIGHT * misfit / batch.n_cells
    return Loss(total, reconstruction, intrinsic_kl, spatial_kl, penalty)


def explained_variance(centred: Tensor, targets: Tensor) -> Tensor:
    """Sum the variance of `targets` that a regression on `centred` explains, less what chance alone gives."""
    n_cells = len(centred)
    root = torch.linalg.cholesky(_covariance(centred))
    white = torch.linalg.solve_triangular(root, centred.T, upper=False)
    by_chance = white.square().sum(0) @ targets.square().sum(1)
    return ((white @ targets).square().sum() - by_chance) / n_cells**2


def mmd(first: Tensor, second: Tensor) -> Tensor:
    """Give the squared maximum mean discrepancy, with the kernel exp(-|x - y|² / d²) of the authors' package."""

    def kernel_mean(a: Tensor, b: Tensor) -> Tensor:
        squared = a.square().sum(1)[:, None] + b.square().sum(1) - 2 * a @ b.T
        return (-squared / a.shape[1] ** 2).exp().mean()

    return kernel_mean(first, first) + kernel_mean(second, second) - 2 * kernel_mean(first, second)


def mutual_information(first: Tensor, second: Tensor) -> Tensor:
    """Give the mutual information of two jointly Gaussian samples."""
    joint = torch.cat([first, second], 1)
    covariance, split = _covariance(joint - joint.mean(0)), first.shape[1]
    return 0.5 * (covariance[:split, :split].logdet() + covariance[split:, split:].logdet() - covariance.logdet())


def _nonlinear(predicted: Tensor, batch: Batch) -> Tensor:
    """Give the part of the predicted responses that neither the group nor the treatment explains."""
    predicted, treatment = (_without_level_means(each, batch.group) for each in (predicted, batch.treatment))
    return predicted - treatment @ torch.linalg.solve(_covariance(treatment), treatment.T @ predicted / batch.n_cells)


def _covariance(centred: Tensor) -> Tensor:
    covariance = centred.T @ centred / len(centred)
    ridge = 1e-4 * (1 + covariance.diagonal().mean().detach())
    return covariance + ridge * torch.eye(len(covariance), device=centred.device)


def _without_level_means(values: Tensor, codes: Tensor) -> Tensor:
    members = torch.nn.functional.one_hot(codes).to(values.dtype)
    return values - members @ (members.T @ values / members.sum(0).clamp_min(1)[:, None])
