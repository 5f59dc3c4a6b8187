"""What one step reads."""

from dataclasses import dataclass

from torch import Tensor


@dataclass
class Batch:
    """Some tiles' cells, followed by those of their neighbours that lie outside them."""

    #: For all rows: each modality's input, rows × modalities observed, and the batch (-1 if unseen).
    inputs: list[Tensor]
    observed: Tensor
    batch: Tensor
    #: From here on, for the tiles' cells only. Their neighbours as rows of this batch, padded with -1.
    neighbours: Tensor
    treatment: Tensor
    #: The response directions with each stratum's mean removed, at unit variance unless they are faint.
    response: Tensor
    #: What a linear map of both embeddings must restore; no columns outside training.
    anchor: Tensor
    group: Tensor
    label: Tensor
    covariates: list[Tensor]
    #: For each modality, the targets of the cells that have it.
    targets: list[dict[str, Tensor]]

    @property
    def n_cells(self) -> int:
        return len(self.neighbours)
