"""A decoder for continuous measurements, and the scoring of any decoder's output."""

import torch
from torch import Tensor, nn
from torch.distributions import Distribution, Normal

Target = dict[str, Tensor]


class GaussianDecoder(nn.Module):
    """Independent normal features. Each one's scale is learned and stays above `min_scale`.

    The floor keeps the model from gaining without limit by copying one feature's noise into the embedding.
    """

    def __init__(self, n_hidden: int, n_features: int, min_scale: float) -> None:
        super().__init__()
        self.mean = nn.Linear(n_hidden, n_features)
        self.log_extra_scale = nn.Parameter(torch.full((n_features,), -2.0))
        self.min_scale = min_scale

    def forward(self, hidden: Tensor, target: Target) -> Normal:
        return Normal(self.mean(hidden), self.min_scale + self.log_extra_scale.exp(), validate_args=False)


def cell_log_prob(decoded: Distribution | Tensor, target: Target) -> Tensor:
    """Reduce a decoder's output to one log-probability per cell."""
    if isinstance(decoded, Tensor):
        return decoded
    log_prob = decoded.log_prob(target["x"].to_dense())
    if "mask" in target:
        log_prob = torch.where(target["mask"].to_dense() != 0, log_prob, 0.0)
    return log_prob.reshape(len(log_prob), -1).sum(1)
