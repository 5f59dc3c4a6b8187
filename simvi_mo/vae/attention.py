"""Dynamic graph attention (GATv2) over a padded table of neighbours."""

import torch
from torch import Tensor, nn
from torch.nn.functional import embedding, leaky_relu


class NeighbourAttention(nn.Module):
    """Average the neighbours' values, weighted by a score of their message and, optionally, the cell's own."""

    def __init__(self, n_message: int, n_out: int, self_query: bool) -> None:
        super().__init__()
        self.value = nn.Linear(n_message, n_out)
        self.query = nn.Linear(n_message, n_out) if self_query else None
        self.score = nn.Linear(n_out, 1, bias=False)

    def forward(self, messages: Tensor, neighbours: Tensor) -> tuple[Tensor, Tensor]:
        """Give the pooled values and the weights. The first rows of `messages` belong to the attending cells."""
        present, rows = neighbours >= 0, neighbours.clamp_min(0)
        sent = self.value(messages)
        values = embedding(rows, sent)
        if self.query is None:
            scores = embedding(rows, self.score(leaky_relu(sent, 0.2)))
        else:
            scores = self.score(leaky_relu(values + self.query(messages[: len(rows)])[:, None], 0.2))
        weights = scores.squeeze(2).masked_fill(~present, -1e9).softmax(1) * present
        return torch.bmm(weights[:, None], values).squeeze(1), weights
