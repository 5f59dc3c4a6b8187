"""Count the identity groups in rings around a cell, and learn thresholds and interactions in those counts."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

#: In cells, outwards. They are finer than the treatment's near the cell, where a threshold falls on a count of a few.
_RING_SIZES = (3, 3, 4, 8, 42)
#: Added to a group's share, so that one cell of a rare group is no outlier.
_RARE = 0.05
#: A wider layer, or one without dropout, learns the training cells' noise.
_WIDTH, _DROPOUT = 48, 0.1
#: Adam moves each weight by about the learning rate, so this factor on them makes the layers learn that much faster.
#: At the common rate, interactions are not found within the shortest schedule.
_GAIN = 3.0


@dataclass(frozen=True, eq=False)
class Rings:
    #: Each cell's 60 nearest, padded with -1.
    nearest: np.ndarray
    #: Each cell's identity group, -1 if nothing of it was measured.
    group: np.ndarray
    #: Each group's share of the cells that the model was fitted to.
    share: np.ndarray

    def of(self, cells: np.ndarray) -> np.ndarray:
        """Give cells × (rings × groups): how far each group's count is from chance, in about standard deviations."""
        shape, table = (len(cells), len(_RING_SIZES), len(self.share)), self.nearest[cells]
        group = np.where(table >= 0, self.group[table], -1)
        ring = np.arange(len(cells))[:, None] * shape[1] + np.repeat(np.arange(shape[1]), _RING_SIZES)
        counts = np.bincount((ring * shape[2] + group)[group >= 0], minlength=np.prod(shape)).reshape(shape)
        total = counts.sum(2, keepdims=True)
        excess = (counts - total * self.share) / np.sqrt(np.maximum(total, 1) * (self.share + _RARE))
        return excess.reshape(len(cells), -1).astype(np.float32)


class RingEncoder(nn.Module):
    """One hidden layer on the rings and the treatment. Its output starts at zero, so all that it adds was learned."""

    def __init__(self, n_groups: int, n_treatment: int, n_out: int) -> None:
        super().__init__()
        self.hidden = nn.Linear(len(_RING_SIZES) * n_groups + n_treatment, _WIDTH)
        self.out = nn.Linear(_WIDTH, n_out, bias=False)
        with torch.no_grad():
            for weights in self.hidden.parameters():
                weights.div_(_GAIN)
            self.out.weight.zero_()

    def forward(self, rings: Tensor, treatment: Tensor) -> Tensor:
        hidden = nn.functional.silu(_GAIN * self.hidden(torch.cat([rings, treatment], 1)))
        return _GAIN * self.out(nn.functional.dropout(hidden, _DROPOUT, self.training))
