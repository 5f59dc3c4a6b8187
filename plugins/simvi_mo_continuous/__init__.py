"""Values that are already normalised or embedded, with a Gaussian likelihood."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, get_args

import numpy as np

from simvi_mo.plugin import AdditiveScale, GaussianDecoder, InputError, Matrix, Modality, Target

if TYPE_CHECKING:
    from anndata import AnnData
    from torch import Tensor, nn

Scaling = Literal["auto", "feature", "shared"]
#: Leading principal components have up to about ten times the median one's spread. Unlike units differ by more.
_MAX_SPREAD_RATIO = 20


@dataclass(kw_only=True, eq=False)
class Continuous(Modality):
    """Components, log-normalised values, metabolites or morphology. Effects are in the units of the input.

    Parameters
    ----------
    layer, loss_weight
        As in `Modality`.
    scaling
        ``"shared"`` divides all features by one number, which keeps leading components ahead of the rest.
        ``"feature"`` gives each unit variance, for features in different units. ``"auto"`` picks ``"shared"`` if every
        feature's standard deviation is within a factor of 20 of the median one.

    Examples
    --------
    >>> from simvi_mo_continuous import Continuous
    >>> modalities = {"morphology": Continuous(scaling="feature")}  # for smo.fit
    """

    api_version = 1

    scaling: Scaling = "auto"

    def __post_init__(self) -> None:
        if self.scaling not in get_args(Scaling):
            raise InputError(f"scaling={self.scaling!r} is unknown. Use one of {get_args(Scaling)}.")

    def fit(self, adata: AnnData, seed: int) -> None:
        values = self.matrix(adata).toarray()
        spread, varies = values.std(0, np.float64), np.ptp(values, axis=0) > 0
        typical = np.median(spread[varies]) if varies.any() else 1.0
        alike = (np.abs(np.log(spread[varies] / typical)) < np.log(_MAX_SPREAD_RATIO)).all()
        shared = alike if self.scaling == "auto" else self.scaling == "shared"
        self.state = {
            "centre": values.mean(0, np.float64).astype(np.float32),
            "scale": np.where(varies & (not shared), spread, typical).astype(np.float32),
            "signed": bool((values < 0).any()),
        }

    def additive_scale(self, covariates: np.ndarray) -> AdditiveScale | None:
        # Abundances reach neighbouring cells. Signed values have no zero from which to measure that.
        return None if self.state["signed"] else AdditiveScale("identity")

    def encoder_input(self, adata: AnnData) -> Matrix:
        return (self.matrix(adata).toarray() - self.state["centre"]) / self.state["scale"]

    def target(self, adata: AnnData) -> dict[str, Matrix]:
        return {"x": self.encoder_input(adata)}

    def decoder(self, n_hidden: int) -> GaussianDecoder:
        return GaussianDecoder(n_hidden, len(self.features), min_scale=0.5)

    def expected(self, decoder: nn.Module, hidden: Tensor, target: Target) -> np.ndarray:
        return decoder(hidden, target).mean.cpu().numpy() * self.state["scale"] + self.state["centre"]
