"""Antibody counts or intensities, with a Gaussian likelihood after a stored transform."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, get_args

import numpy as np

from simvi_mo.plugin import (
    AdditiveScale,
    GaussianDecoder,
    InputError,
    Matrix,
    Modality,
    Target,
    log_normalise,
    require_counts,
    row_totals,
)

if TYPE_CHECKING:
    import pandas as pd
    from anndata import AnnData
    from torch import Tensor, nn

Transform = Literal["auto", "log_share", "clr", "arcsinh", "none"]
# In a smaller panel the total is mostly biology, so dividing by it would move every marker.
_MIN_PANEL_FOR_TOTALS = 10
# Logarithms of 16-bit intensities stay below the first, and unlike raw values within the second times their median.
_MAX_LOGARITHM, _MAX_LOG_TAIL = 17, 4
# Fewer values can all be dim by chance.
_ENOUGH_VALUES = 200


@dataclass(kw_only=True, eq=False)
class Protein(Modality):
    """Protein abundance. Effects are in the units of the transformed values, whose logarithms are natural ones.

    Parameters
    ----------
    layer, loss_weight
        As in `Modality`.
    transform
        ``"log_share"``: ``log1p`` of counts scaled to the median total. ``"clr"``: ``log1p`` centred within each cell.
        ``"arcsinh"``: of each intensity over a fifth of its marker's median. ``"none"``: the values as they are.
        ``"auto"`` picks ``"none"`` for values that are negative or already logarithms, ``"log_share"`` for whole
        numbers in a panel of ten or more, and otherwise ``"arcsinh"``. Features whose ``var["feature_types"]`` is
        ``"Protein Expression"``, as the readers mark intensities, are never taken for counts.

    Examples
    --------
    >>> from simvi_mo_protein import Protein
    >>> modalities = {"protein": Protein(transform="clr")}  # for smo.fit
    >>> model.modalities["protein"].state["transform"]  # what "auto" chose
    'log_share'
    """

    api_version = 1

    transform: Transform = "auto"

    def __post_init__(self) -> None:
        if self.transform not in get_args(Transform):
            raise InputError(f"transform={self.transform!r} is unknown. Use one of {get_args(Transform)}.")

    def validate(self, adata: AnnData) -> None:
        super().validate(adata)
        transform = self.state.get("transform", self.transform)
        values = self.matrix(adata)
        if transform in ("log_share", "clr") and (values.data < 0).any():
            raise InputError(
                f"The {transform!r} transform needs counts, but some values are negative. Pass raw counts."
            )
        if transform == "log_share" and self.transform == "auto":
            require_counts(values)
        fitted_to_intensities = self.state.get("transform") == "arcsinh" and values.nnz > _ENOUGH_VALUES
        if fitted_to_intensities and values.max() < np.median(self.state["cofactor"]):
            raise InputError(
                "The brightest value is far below the typical one of the fitted intensities, so these look "
                "transformed. Give all cells on one scale, or fit them apart."
            )

    def fit(self, adata: AnnData, seed: int) -> None:
        raw = self.matrix(adata).toarray()
        self.state = {
            "transform": _suitable_transform(raw, adata.var) if self.transform == "auto" else self.transform,
            "median_total": float(np.median(raw.sum(1))),
            "cofactor": np.array([np.median(x[x > 0]) / 5 if (x > 0).any() else 1 for x in raw.T], np.float32),
        }
        values = self.outcome(adata, self.covariates(adata))
        spread = values.std(0)
        self.state |= {"centre": values.mean(0), "scale": np.where(spread > 1e-6, spread, 1).astype(np.float32)}

    def covariates(self, adata: AnnData) -> np.ndarray:
        if self.state["transform"] == "log_share":
            return np.log1p(row_totals(self.matrix(adata)))[:, None]
        if self.state["transform"] == "clr":
            return row_totals(self.matrix(adata).log1p())[:, None] / adata.n_vars
        return super().covariates(adata)

    def outcome(self, adata: AnnData, covariates: np.ndarray) -> np.ndarray:
        raw = self.matrix(adata)
        match self.state["transform"]:
            case "log_share":
                return log_normalise(raw, np.expm1(covariates[:, 0]), self.state["median_total"]).toarray()
            case "clr":
                return np.log1p(raw.toarray()) - covariates
            case "arcsinh":
                return np.arcsinh(raw.toarray() / self.state["cofactor"])
        return raw.toarray()

    def outcome_unit(self) -> str | None:
        units = {"log_share": "ln(1 + normalised counts)", "clr": "centred log ratio", "arcsinh": "arcsinh intensity"}
        return units.get(self.state["transform"])

    def additive_scale(self, covariates: np.ndarray) -> AdditiveScale:
        match self.state["transform"]:
            case "log_share":
                return AdditiveScale("log1p", size=np.expm1(covariates[:, 0]))
            case "clr":
                return AdditiveScale("log1p", offset=covariates[:, 0])
            case "arcsinh":
                return AdditiveScale("arcsinh")
        return AdditiveScale("identity")

    def encoder_input(self, adata: AnnData) -> Matrix:
        return (self.outcome(adata, self.covariates(adata)) - self.state["centre"]) / self.state["scale"]

    def target(self, adata: AnnData) -> dict[str, Matrix]:
        return {"x": self.encoder_input(adata)}

    def decoder(self, n_hidden: int) -> GaussianDecoder:
        return GaussianDecoder(n_hidden, len(self.features), min_scale=0.25)

    def expected(self, decoder: nn.Module, hidden: Tensor, target: Target) -> np.ndarray:
        return decoder(hidden, target).mean.cpu().numpy() * self.state["scale"] + self.state["centre"]


def _suitable_transform(raw: np.ndarray, var: pd.DataFrame) -> str:
    whole = (raw == raw.round()).all()
    median, top = np.quantile(raw[raw != 0], [0.5, 0.999])
    if (raw < 0).any() or (not whole and top < min(_MAX_LOGARITHM, _MAX_LOG_TAIL * median)):
        return "none"
    stains = "feature_types" in var and var["feature_types"].isin(["Protein Expression"]).any()
    return "log_share" if whole and not stains and raw.shape[1] >= _MIN_PANEL_FOR_TOTALS else "arcsinh"
