"""Cells made ready for the network."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from simvi_mo._utils.arrays import cross, demean
from simvi_mo.data.layout import Keys, Layout
from simvi_mo.fitting.inputs import Encoded
from simvi_mo.vae.batches import Cells

if TYPE_CHECKING:
    from simvi_mo.fitting.model import Model


@dataclass
class Prepared:
    keys: Keys
    layout: Layout
    encoded: Encoded
    cells: Cells
    #: For each of the model's modalities that the data hold, its key there.
    data_keys: dict[str, str]


def strata_of(layout: Layout, group: np.ndarray) -> np.ndarray:
    """Number the sets of cells within which a difference may be called spatial."""
    return cross(layout.library.codes, layout.batch.codes, layout.label.codes, group)


def network_cells(model: Model, layout: Layout, encoded: Encoded, group: np.ndarray) -> Cells:
    """Gather what the network reads. `encoded` must already be corrected for batch."""
    profiles = encoded.of_first(model.n_trained)
    treatment = model.surroundings.treatment(profiles, group, layout.neighbours)
    strength = model.surroundings.strength
    # A faint direction can leak little, and is as likely to be a subtype, which the intrinsic embedding should keep.
    emphasis = np.sqrt(np.interp(strength, [0.08, 0.2], [0.01, 1])).astype(np.float32)
    return Cells(
        inputs=encoded.inputs()[: model.n_trained],
        observed=profiles.observed,
        covariates=profiles.covariates,
        batch=layout.batch.set_categories(model.batches).codes,
        group=group,
        label=layout.label.set_categories(model.labels).codes,
        treatment=treatment,
        response=demean(treatment[:, : len(strength)], strata_of(layout, group)) * emphasis,
        anchor=np.zeros((len(group), 0), np.float32),
        graph=layout.neighbours.graph,
    )
