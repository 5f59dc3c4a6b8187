"""Values that are already normalised or embedded, with a Gaussian likelihood."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, get_args

import numpy as np

from simvi_mo.plugin import GaussianDecoder, InputError, Matrix, Modality

if TYPE_CHECKING:
    from anndata import AnnData

Scaling = Literal["auto", "feature", "shared"]


@dataclass(kw_only=True, eq=False)
class Continuous(Modality):
    api_version = 1

    scaling: Scaling = "shared"

    def fit(self, adata: AnnData, seed: int) -> None:
        values = self.matrix(adata).toarray()
        spread = values.std(0)
        self.state = {"centre": values.mean(0), "scale": np.full_like(spread, np.median(spread))}

    def encoder_input(self, adata: AnnData) -> Matrix:
        return (self.matrix(adata).toarray() - self.state["centre"]) / self.state["scale"]

    def target(self, adata: AnnData) -> dict[str, Matrix]:
        return {"x": self.encoder_input(adata)}

    def decoder(self, n_hidden: int) -> GaussianDecoder:
        return GaussianDecoder(n_hidden, len(self.features), min_scale=0.5)
