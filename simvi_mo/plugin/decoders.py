"""A decoder for continuous measurements, and the scoring of any decoder's output."""

import torch
from torch import Tensor, nn
from torch.distributions import Distribution, Normal

Target = dict[str, Tensor]


class GaussianDecoder(nn.Module):
    """Independent normal features, each with a learned standard deviation.

    Parameters
    ----------
    n_hidden
        The width of the input.
    n_features
        The columns of ``target["x"]``.
    min_scale
        The least standard deviation, in the unit of the target. It keeps the model from gaining without limit by
        copying one feature's noise into the embedding.

    Examples
    --------
    >>> decoder = smo.plugin.GaussianDecoder(8, 12, min_scale=0.5)
    """

    def __init__(self, n_hidden: int, n_features: int, min_scale: float) -> None:
        super().__init__()
        self.mean = nn.Linear(n_hidden, n_features)
        self.log_extra_scale = nn.Parameter(torch.full((n_features,), -2.0))
        self.min_scale = min_scale

    def forward(self, hidden: Tensor, target: Target) -> Normal:
        """Decode a batch of cells.

        Parameters
        ----------
        hidden
            Cells × `n_hidden`.
        target
            Not used.

        Returns
        -------
        A normal distribution over cells × features.

        Examples
        --------
        >>> import torch
        >>> smo.plugin.GaussianDecoder(8, 12, min_scale=0.5).forward(torch.zeros(5, 8), {}).batch_shape
        torch.Size([5, 12])
        """
        return Normal(self.mean(hidden), self.min_scale + self.log_extra_scale.exp(), validate_args=False)


def cell_log_prob(decoded: Distribution | Tensor, target: Target) -> Tensor:
    """Reduce a decoder's output to one log-probability per cell."""
    if isinstance(decoded, Tensor):
        return decoded
    log_prob = decoded.log_prob(target["x"].to_dense())
    if "mask" in target:
        log_prob = torch.where(target["mask"].to_dense() != 0, log_prob, 0.0)
    return log_prob.reshape(len(log_prob), -1).sum(1)
