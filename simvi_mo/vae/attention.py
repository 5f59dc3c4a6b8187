"""Graph attention over a padded table of neighbours."""

import warnings

import torch
from torch import Tensor, nn


class NeighbourAttention(nn.Module):
    """Average the neighbours' values, weighted by a score of their message and, optionally, the cell's own."""

    def __init__(self, n_message: int, n_out: int, self_query: bool) -> None:
        super().__init__()
        # It takes seconds to load, and announces its own use of torch.jit.
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            from torch_geometric.nn import GATv2Conv

        self.layer, self.self_query = GATv2Conv(n_message, n_out, add_self_loops=False), self_query

    def forward(self, messages: Tensor, neighbours: Tensor) -> tuple[Tensor, Tensor]:
        """Give the pooled values and the weights. The first rows of `messages` belong to the attending cells."""
        present, own = neighbours >= 0, messages[: len(neighbours)]
        edges = torch.stack([neighbours[present], present.nonzero()[:, 0]])
        query = own if self.self_query else torch.zeros_like(own)
        pooled, (_, weights) = self.layer((messages, query), edges, return_attention_weights=True)
        return pooled, weights.new_zeros(present.shape).masked_scatter(present, weights)
