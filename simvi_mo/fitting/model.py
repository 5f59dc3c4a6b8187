"""A trained model: embed cells with it, save it and load it."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import AbstractContextManager
from copy import deepcopy
from typing import Any

import pandas as pd
from scipy import sparse

from simvi_mo._utils.archives import read_archive, write_archive
from simvi_mo._utils.files import PathLike
from simvi_mo._utils.threads import serial_blas
from simvi_mo._utils.torch_defaults import plain_torch
from simvi_mo.data.access import Data
from simvi_mo.data.modalities import ModalityChoice
from simvi_mo.data.slots import require_spared
from simvi_mo.data.spatialdata import placed_table
from simvi_mo.diagnostics import Diagnostics
from simvi_mo.errors import InputError
from simvi_mo.fitting.annotation import WholeCohort, annotate
from simvi_mo.fitting.embedding import attention_matrix, embed
from simvi_mo.fitting.new_data import match_sources, prepare_new_cells
from simvi_mo.fitting.parts import TrainedParts
from simvi_mo.fitting.prediction import Where, expected_values, predicted_key
from simvi_mo.fitting.schema import MODEL, restore_model
from simvi_mo.plugin import Modality
from simvi_mo.vae.distributed import pick_device


class Model(TrainedParts):
    """What `fit` and `load` return.

    Attributes
    ----------
    modalities : dict
        The fitted plugins by key.
    n_trained : int
        How many of them, from the first, trained the model. The rest only serve as outcomes.
    config : Config
        The settings, with the preset's filled in.
    history : DataFrame
        A row for each of up to ten points of training.

        ``step`` : int
            Optimiser steps so far.
        ``intrinsic_kl``, ``spatial_kl`` : float
            Each embedding's KL divergence from its prior in that step's batch, in nats per cell.
        ``penalty`` : float
            `Config.penalty` in that batch, before it is weighted.
        ``training``, ``validation`` : float
            The negative log-likelihood of a fixed set of training cells, and of held-out ones, in nats per cell.
        ``validation_*`` : float
            Each modality's part of ``validation``, under its key.
    set_aside : dict
        Numbers of the training cells and features that needed special treatment, by reason.

    Examples
    --------
    >>> isinstance(model, smo.Model), list(model.modalities)
    (True, ['rna', 'atac', 'protein'])
    >>> losses = model.history[["step", "training", "validation"]]
    """

    def __repr__(self) -> str:
        plugins = ", ".join(f"{key or 'X'}: {type(modality).__name__}" for key, modality in self.modalities.items())
        return f"<simvi_mo.Model ({plugins}), preset {self.preset!r}, {len(self.identity.centroids)} identity groups>"

    def transform(
        self,
        data: Data,
        *,
        modalities: ModalityChoice = None,
        key_added: str | None = None,
        one_tissue: bool = False,
        device: str = "auto",
        **keys: str | None,
    ) -> Data:
        """Embed `data` in place, writing the same slots as `fit`, and return it.

        Features are matched by name, and up to a fifth may be absent. A batch that the model has not seen is shifted
        onto the trained identity groups. A whole modality may be absent.

        Parameters
        ----------
        data
            A MuData, AnnData or SpatialData object of new or fitted cells.
        modalities
            Only needed where the measurements are in another layer: ``{"rna": smo.modality("rna", layer="raw")}``.
        key_added, device
            As in `fit`.
        one_tissue
            Skip the check for sections that share a coordinate frame.
        **keys
            `spatial_key`, `library_key`, `batch_key`, `labels_key` or `graph_key`, where they differ from `fit`'s.

        Returns
        -------
        `data` itself.

        Examples
        --------
        >>> new = smo.datasets.simulate(200, 60, 300, n_proteins=12)
        >>> model.transform(new).obsm["X_spatial"].shape
        (200, 20)
        """
        with self._placed(data, modalities, keys, keep=True) as (table, slot):
            require_spared(table, slot, key_added)
            embed_new_cells(self, table, modalities, one_tissue, keys | {"spatial_key": slot}, device, key_added)
        return data

    @plain_torch()
    def predict(
        self,
        data: Data,
        modality: str | None = None,
        *,
        surroundings: Where = "observed",
        features: Any = None,
        modalities: ModalityChoice = None,
        one_tissue: bool = False,
        device: str = "auto",
        **keys: str | None,
    ) -> pd.DataFrame:
        """Give denoised values of one modality, also for the cells that lack it. Nothing is written.

        Parameters
        ----------
        data
            Fitted or new cells, as in `transform`. The modality may be absent from some cells or from all.
        modality
            Its key. It can be left out if one modality trained the model.
        surroundings
            ``"observed"``, or ``"average"`` for the mean spatial state of the cell's identity group in its section.
        features
            Names, positions or a mask. By default, all that trained the model.
        modalities, one_tissue, device, **keys
            As in `transform`.

        Returns
        -------
        A float32 DataFrame of cells × features, for a cell of typical depth in its own batch: counts for RNA and ATAC,
        transformed values for protein, and the given units for continuous values. NaN for a cell in which nothing was
        measured.

        Examples
        --------
        >>> denoised = model.predict(mdata, "rna")
        >>> change = denoised - model.predict(mdata, "rna", surroundings="average")
        >>> change.shape
        (800, 60)
        """
        with self._placed(data, modalities, keys) as (table, slot):
            key, sources = predicted_key(self, modality, surroundings), match_sources(self, table, modalities)
            prepared = prepare_new_cells(self, table, sources, one_tissue, keys | {"spatial_key": slot})
        values = expected_values(self, prepared, key, sources.get(key), surroundings, features, pick_device(device))
        values.index = table.obs_names.copy()
        return values

    @plain_torch()
    def attention(self, data: Data, *, device: str = "auto", **keys: str | None) -> sparse.csr_matrix:
        """Give the weights that each cell puts on its neighbours. Nothing is written.

        They are equal unless the model has attention, as the paper preset and ``Config(attention=True)`` do.

        Parameters
        ----------
        data, device, **keys
            As in `transform`.

        Returns
        -------
        A CSR matrix of cells × cells, whose row i holds the weights of cell i as shares from 0 to 1.

        Examples
        --------
        >>> model.attention(mdata).shape
        (800, 800)
        """
        with self._placed(data, None, keys) as (table, slot):
            sources = match_sources(self, table, None)
            prepared = prepare_new_cells(self, table, sources, False, keys | {"spatial_key": slot})
        return attention_matrix(self.network, prepared, pick_device(device))

    def diagnostics(self) -> Diagnostics:
        """Say whether the fit can be trusted, with the numbers behind that verdict.

        Returns
        -------
        A copy of the `Diagnostics` that `fit` computed.

        Examples
        --------
        >>> verdict = model.diagnostics().verdict
        """
        if self.checks is None:
            raise InputError("This model did not finish training, so it has no diagnostics. Fit it again.")
        return deepcopy(self.checks)

    def save(self, path: PathLike) -> None:
        """Write one file of tensors and JSON, which `load` reads.

        Parameters
        ----------
        path
            The file to write. An earlier one stays whole until the new one is.

        Examples
        --------
        >>> model.save("model.safetensors")
        """
        write_archive(path, "model", MODEL.dump(self))

    def _placed(
        self, data: Data, modalities: ModalityChoice, keys: dict[str, str | None], *, keep: bool = False
    ) -> AbstractContextManager[tuple[Data, str]]:
        return placed_table(data, modalities, keys.get("spatial_key") or self.keys.spatial_key, keep=keep)


@plain_torch()
@plain_torch()
@serial_blas()
def embed_new_cells(
    model: Model,
    data: Data,
    modalities: ModalityChoice,
    one_tissue: bool,
    keys: dict[str, str | None],
    device: str,
    key_added: str | None,
    whole: WholeCohort | None = None,
) -> None:
    prepared = prepare_new_cells(model, data, match_sources(model, data, modalities), one_tissue, keys)
    annotate(data, model, prepared, embed(model.network, prepared, pick_device(device)), key_added, whole)


def load(path: PathLike, *, modalities: Mapping[str, Modality] | Modality | None = None) -> Model:
    """Read a model that `Model.save` wrote. No code named by the file is imported or run.

    Parameters
    ----------
    path
        The file to read.
    modalities
        Instances, by key, of plugins that are not installed as entry points.

    Returns
    -------
    The `Model`, on the CPU.

    Examples
    --------
    >>> model.save("model.safetensors")
    >>> list(smo.load("model.safetensors").modalities)
    ['rna', 'atac', 'protein']
    """
    return Model(**vars(restore_model(read_archive(path, "model"), modalities, str(path))))
