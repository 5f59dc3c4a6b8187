"""Counts or intensities without what spilled in from cells of other types."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
from scipy import sparse

from simvi_mo._utils.arrays import inverse_map
from simvi_mo._utils.matrices import as_csr
from simvi_mo.data import access
from simvi_mo.data.features import unique_names
from simvi_mo.data.slots import read_fit
from simvi_mo.data.spatialdata import takes_spatialdata
from simvi_mo.errors import InputError

if TYPE_CHECKING:
    from simvi_mo.data.modalities import ModalityChoice


@takes_spatialdata
def corrected_counts(
    data: access.Data,
    modality: str | None = None,
    *,
    by: str | None = None,
    modalities: ModalityChoice = None,
    fit_key: str | None = None,
    seed: int = 0,
) -> sparse.csr_matrix:
    """Give a modality's counts or intensities, each times the expected share that is the cell's own.

    They are for plots and marker tables. Give `spatial_effects` the raw ones, as it also allows for this model's error.

    Parameters
    ----------
    data
        A fitted MuData or AnnData. Nothing is written to it.
    modality
        Its key. Optional if there is one.
    by, modalities, fit_key, seed
        As in `spatial_effects`.

    Returns
    -------
    A float32 CSR matrix with the shape and unit of the modality's own, ready for its ``layers``. It equals the input
    where no spill-over is found, as on a grid of spots.

    Examples
    --------
    >>> mdata["rna"].layers["corrected"] = smo.tl.corrected_counts(mdata, "rna", by="cell_type")
    """
    # Here, so that the other tools do not import torch.
    from simvi_mo.effects.engine import own_shares
    from simvi_mo.tl.outcomes import choose_outcome
    from simvi_mo.tl.problems import effect_problem

    fitted = read_fit(data, fit_key)
    chosen = choose_outcome(data, modality, fitted, modalities)
    if (source := chosen.measurements) is None or chosen.outcome.additive is None:
        raise InputError(
            f"{chosen.name!r} has no model of spill-over. Name a modality of counts or intensities, whose plugin "
            "defines additive_scale."
        )
    whole = as_csr(access.matrix_of(source.adata, source.modality.layer)[:]).tocsc()
    if (whole.data < 0).any():
        raise InputError("Some values are negative, so they have no shares. Give the raw counts or intensities.")
    modelled = unique_names(source.var.index).isin(source.present)  # all but the controls
    counts = whole if modelled.all() else whole[:, modelled]
    cell_of_row = inverse_map(access.rows_in(data, source.key), counts.shape[0])
    for columns, shares in own_shares(effect_problem(data, fitted, chosen, [], by, fit_key, seed), seed):
        stored = slice(counts.indptr[columns.start], counts.indptr[columns.stop])
        column = np.repeat(np.arange(shares.shape[1]), np.diff(counts.indptr[columns.start : columns.stop + 1]))
        cell = cell_of_row[counts.indices[stored]]
        counts.data[stored] *= np.where(cell >= 0, shares[cell, column], 1)
    whole.data[np.repeat(modelled, np.diff(whole.indptr))] = counts.data
    return whole.tocsr()
