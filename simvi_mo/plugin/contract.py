"""The class that a plugin extends."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from scipy import sparse
from torch import Tensor, nn

from simvi_mo._utils.additive import AdditiveScale
from simvi_mo._utils.matrices import Matrix, as_csr
from simvi_mo.errors import InputError, not_found
from simvi_mo.plugin.decoders import Target

if TYPE_CHECKING:
    from anndata import AnnData

API_VERSION = 1


@dataclass(kw_only=True, eq=False)
class Modality(ABC):
    """How one kind of measurement is read, encoded and scored.

    A subclass sets ``api_version = 1`` and writes `decoder`; all else has a default. Options are dataclass fields
    that hold JSON values, and what `fit` learns goes in `state`.

    `fit` sees an in-memory sample of the cells. The methods that take `adata` then see any chunk of cells, always
    with the columns that `fit` saw, in that order. They run in threads, so they must leave the plugin and `adata`
    unchanged, and must treat each row on its own.
    Only `fit` can rely on the annotations in ``var``.

    Parameters
    ----------
    layer
        The layer that holds the measurements: None for ``X``, and ``"raw"`` for ``.raw`` with its own features.
    loss_weight
        Multiplies this modality's log-likelihood.
    """

    api_version: ClassVar[int]
    #: Whether the core may replace `encoder_input` by its principal components before `encoder` sees it.
    compressible: ClassVar[bool] = True
    #: Whether sparse targets reach the decoder as coalesced COO tensors, and not as dense ones.
    sparse_targets: ClassVar[bool] = False
    #: Option defaults by preset. A preset other than the default trains on the modalities that list it.
    presets: ClassVar[dict[str, dict[str, Any]]] = {}

    layer: str | None = None
    loss_weight: float = 1.0
    #: NumPy arrays and JSON values, saved with the model.
    state: dict[str, Any] = field(default_factory=dict, init=False, repr=False)
    #: The names of the columns that `fit` sees, set by the core.
    features: list[str] = field(default_factory=list, init=False, repr=False)

    def layers(self) -> list[str | None]:
        """Name the matrices to load, with None for ``X``. A cell that is zero in all of them counts as unmeasured."""
        return [self.layer]

    def matrix(self, adata: AnnData, layer: str | None = None) -> sparse.csr_matrix:
        """Copy one of `layers`, by default the main one, as float32 CSR."""
        layer = layer or self.layer
        if layer is not None and layer not in adata.layers:
            raise not_found(layer, "layers", adata.layers)
        return as_csr(adata.X if layer is None else adata.layers[layer])

    def validate(self, adata: AnnData) -> None:
        """Raise `InputError` for values that this modality cannot use. Runs before `fit`, and on new data."""
        if not np.isfinite(self.matrix(adata).data).all():
            raise InputError("The matrix holds NaN or infinite values. Remove those cells or features, or fill them.")

    def fit(self, adata: AnnData, seed: int) -> None:  # noqa: B027
        """Select features and learn preprocessing into `state`."""

    def covariates(self, adata: AnnData) -> np.ndarray:
        """Give cells × nuisance variables, such as log depth. Embeddings and effects are adjusted for them."""
        return np.zeros((adata.n_obs, 0), np.float32)

    def encoder_input(self, adata: AnnData) -> Matrix:
        """Give what the encoder reads: finite, and with noise of a similar size in every column."""
        values = self.matrix(adata)
        values.data = np.sign(values.data) * np.log1p(np.abs(values.data))
        return values

    def target(self, adata: AnnData) -> dict[str, Matrix]:
        """Give what the likelihood scores, as ``"x"``, and any other per-cell matrices that the decoder needs.

        Where a ``"mask"`` shaped like ``"x"`` is zero, entries are left out of a distribution's log-probability.
        """
        return {"x": self.matrix(adata)}

    def outcome(self, adata: AnnData, covariates: np.ndarray) -> Matrix:
        """Give the values on which effects are estimated: a column per feature, NaN where unmeasured.

        `covariates` holds what that method gave when these cells were embedded, so depth survives the removal of
        features.
        """
        return self.matrix(adata)

    def additive_scale(self, covariates: np.ndarray) -> AdditiveScale | None:
        """Say how `outcome` follows from counts or intensities, so that spill-over between cells can be removed.

        `covariates` is as in `outcome`. None, the default, suits values that do not add up, such as proportions.
        """
        return None

    def representations(self, adata: AnnData) -> dict[str, np.ndarray]:
        """Give named matrices for the modality's ``obsm``."""
        return {}

    def encoder(self, n_inputs: int, n_hidden: int) -> nn.Module:
        """Build the module that maps a dense batch of inputs to cells × `n_hidden`."""
        return nn.Linear(n_inputs, n_hidden)

    @abstractmethod
    def decoder(self, n_hidden: int) -> nn.Module:
        """Build the module called as ``decoder(hidden, target)``.

        It returns a torch or Pyro distribution over ``target["x"]``, or each cell's log-probability.
        """

    def expected(self, decoder: nn.Module, hidden: Tensor, target: Target) -> np.ndarray:
        """Give what `Model.predict` returns: a column per feature, NaN for those that the decoder leaves out.

        Every row of `target` is that of one cell of typical depth. It is empty if the data lack this modality. The
        default is the mean of the decoder's distribution.
        """
        name = type(self).__name__
        if not target:
            raise InputError(
                f"{name} predicts from a measured cell's target, and these data have none. Include some cells with "
                "this modality, or give the plugin an `expected` method."
            )
        decoded = decoder(hidden, target)
        if isinstance(decoded, Tensor) or decoded.mean.shape != (len(hidden), len(self.features)):
            raise InputError(f"The decoder of {name} has no mean for each feature. Give it an `expected` method.")
        return decoded.mean.cpu().numpy()
