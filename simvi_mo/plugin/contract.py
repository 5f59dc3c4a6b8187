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

#: The version of the contract, which a plugin's `api_version` must equal.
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

    Examples
    --------
    >>> from simvi_mo.plugin import GaussianDecoder, Modality
    >>> class Intensity(Modality):
    ...     api_version = 1
    ...
    ...     def decoder(self, n_hidden):
    ...         return GaussianDecoder(n_hidden, len(self.features), min_scale=0.5)
    >>> modalities = {"stains": Intensity(layer="scaled")}  # for smo.fit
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
        """Name the matrices to load. A cell that is zero in all of them counts as unmeasured.

        Returns
        -------
        A list of layers' names, with None for ``X``. By default only `layer`.

        Examples
        --------
        >>> smo.modality("rna", layer="counts").layers()
        ['counts']
        """
        return [self.layer]

    def matrix(self, adata: AnnData, layer: str | None = None) -> sparse.csr_matrix:
        """Copy one of `layers`.

        Parameters
        ----------
        adata
            A chunk of cells.
        layer
            Its name. By default the main one.

        Returns
        -------
        A float32 CSR matrix of cells × features.

        Examples
        --------
        >>> smo.modality("rna").matrix(mdata["rna"]).format
        'csr'
        """
        layer = layer or self.layer
        if layer is not None and layer not in adata.layers:
            raise not_found(layer, "layers", adata.layers)
        return as_csr(adata.X if layer is None else adata.layers[layer])

    def validate(self, adata: AnnData) -> None:
        """Raise `InputError` for values that this modality cannot use. Runs before `fit`, and on new data.

        Parameters
        ----------
        adata
            The cells to check. By default, NaN and infinite values are refused.

        Examples
        --------
        >>> smo.modality("rna").validate(mdata["rna"])
        """
        if not np.isfinite(self.matrix(adata).data).all():
            raise InputError("The matrix holds NaN or infinite values. Remove those cells or features, or fill them.")

    def fit(self, adata: AnnData, seed: int) -> None:  # noqa: B027
        """Select features and learn preprocessing into `state`.

        Parameters
        ----------
        adata
            An in-memory sample of the cells.
        seed
            For any random draw.

        Examples
        --------
        >>> atac = smo.modality("atac", n_components=5)
        >>> atac.fit(mdata["atac"], seed=0)
        >>> atac.state["loadings"].shape
        (300, 5)
        """

    def covariates(self, adata: AnnData) -> np.ndarray:
        """Give nuisance variables, such as log depth. Embeddings and effects are adjusted for them.

        Parameters
        ----------
        adata
            A chunk of cells.

        Returns
        -------
        An array of cells × variables, in any unit. By default it has no column.

        Examples
        --------
        >>> model.modalities["rna"].covariates(mdata["rna"]).shape
        (800, 1)
        """
        return np.zeros((adata.n_obs, 0), np.float32)

    def encoder_input(self, adata: AnnData) -> Matrix:
        """Give what the encoder reads: finite, and with noise of a similar size in every column.

        Parameters
        ----------
        adata
            A chunk of cells.

        Returns
        -------
        An array or CSR matrix of cells × inputs. By default, the signed ``log1p`` of `matrix`.

        Examples
        --------
        >>> model.modalities["atac"].encoder_input(mdata["atac"]).shape
        (800, 50)
        """
        values = self.matrix(adata)
        values.data = np.sign(values.data) * np.log1p(np.abs(values.data))
        return values

    def target(self, adata: AnnData) -> dict[str, Matrix]:
        """Give what the likelihood scores, and any other per-cell matrices that the decoder needs.

        Parameters
        ----------
        adata
            A chunk of cells.

        Returns
        -------
        A dict of arrays or CSR matrices with a row per cell.

        ``"x"``
            What is scored. By default `matrix`.
        ``"mask"``
            Optional, and shaped like ``"x"``. Where it is zero, entries are left out of a distribution's
            log-probability.

        Examples
        --------
        >>> list(model.modalities["rna"].target(mdata["rna"]))
        ['x']
        """
        return {"x": self.matrix(adata)}

    def outcome(self, adata: AnnData, covariates: np.ndarray) -> Matrix:
        """Give the values on which effects are estimated, which sets the unit of an effect.

        Parameters
        ----------
        adata
            A chunk of cells.
        covariates
            What that method gave when these cells were embedded, so that depth survives the removal of features.

        Returns
        -------
        An array or CSR matrix of cells × features, NaN where unmeasured. By default `matrix`.

        Examples
        --------
        >>> rna = model.modalities["rna"]
        >>> rna.outcome(mdata["rna"], rna.covariates(mdata["rna"])).shape
        (800, 60)
        """
        return self.matrix(adata)

    def outcome_unit(self) -> str | None:
        """Name the unit of `outcome`, for axes and sentences.

        Returns
        -------
        A few words or a short formula. None, the default, leaves it unnamed.

        Examples
        --------
        >>> model.modalities["rna"].outcome_unit()
        'ln(1 + normalised counts)'
        """
        return None

    def additive_scale(self, covariates: np.ndarray) -> AdditiveScale | None:
        """Say how `outcome` follows from counts or intensities, so that spill-over between cells can be removed.

        Parameters
        ----------
        covariates
            As in `outcome`.

        Returns
        -------
        An `AdditiveScale`. None, the default, suits values that do not add up, such as proportions.

        Examples
        --------
        >>> rna = model.modalities["rna"]
        >>> rna.additive_scale(rna.covariates(mdata["rna"])).link
        'log1p'
        """
        return None

    def representations(self, adata: AnnData) -> dict[str, np.ndarray]:
        """Give named matrices for the modality's ``obsm``.

        Parameters
        ----------
        adata
            A chunk of cells.

        Returns
        -------
        A dict of arrays with a row per cell, by slot. By default it is empty.

        Examples
        --------
        >>> list(model.modalities["atac"].representations(mdata["atac"]))
        ['X_lsi']
        """
        return {}

    def encoder(self, n_inputs: int, n_hidden: int) -> nn.Module:
        """Build the modality's first layer.

        Parameters
        ----------
        n_inputs
            The columns of `encoder_input`, or the number of its principal components if those replace it.
        n_hidden
            The width of the output.

        Returns
        -------
        A module that maps a dense batch of cells × `n_inputs` to cells × `n_hidden`. By default a linear one.

        Examples
        --------
        >>> smo.modality("rna").encoder(60, 128)
        Linear(in_features=60, out_features=128, bias=True)
        """
        return nn.Linear(n_inputs, n_hidden)

    @abstractmethod
    def decoder(self, n_hidden: int) -> nn.Module:
        """Build the modality's likelihood.

        Parameters
        ----------
        n_hidden
            The width of the decoder's input.

        Returns
        -------
        A module that is called as ``decoder(hidden, target)``. That gives a torch or Pyro distribution over
        ``target["x"]``, or each cell's log-probability in nats.

        Examples
        --------
        >>> import torch
        >>> model.modalities["protein"].decoder(8)(torch.zeros(5, 8), {}).mean.shape
        torch.Size([5, 12])
        """

    def expected(self, decoder: nn.Module, hidden: Tensor, target: Target) -> np.ndarray:
        """Give what `Model.predict` returns. The default is the mean of the decoder's distribution.

        Parameters
        ----------
        decoder
            The trained module that `decoder` built.
        hidden
            Its input, cells × `n_hidden`.
        target
            Tensors in which every row is the `target` of one cell of typical depth. It is empty if the data lack this
            modality.

        Returns
        -------
        An array of cells × features, NaN for features that the decoder leaves out.

        Examples
        --------
        >>> import torch
        >>> protein = model.modalities["protein"]
        >>> with torch.no_grad():
        ...     protein.expected(protein.decoder(8), torch.zeros(5, 8), {}).shape
        (5, 12)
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
