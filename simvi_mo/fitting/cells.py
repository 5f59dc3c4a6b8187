"""Cells made ready for a model's network."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from simvi_mo._utils.arrays import demean
from simvi_mo.data.layout import Layout
from simvi_mo.fitting.inputs import Inputs
from simvi_mo.fitting.parts import ClosedFormParts
from simvi_mo.vae.batches import Cells
from simvi_mo.vae.rings import Rings


@dataclass(frozen=True, eq=False)
class PreparedCells:
    """The cells of the data, as one model sees them."""

    layout: Layout
    #: Corrected for batch and depth.
    inputs: Inputs
    cells: Cells

    @property
    def set_aside(self) -> dict[str, int]:
        return {reason: count for reason, count in (self.layout.set_aside | self.inputs.set_aside).items() if count}


def gather_cells(
    model: ClosedFormParts, layout: Layout, inputs: Inputs, group: np.ndarray, treatment: np.ndarray
) -> PreparedCells:
    """Put together what the network reads. `inputs` must already be corrected."""
    strength = model.surroundings.strength
    # A faint direction can leak little, and is as likely to be a subtype, which the intrinsic embedding should keep.
    emphasis = np.sqrt(np.interp(strength, [0.08, 0.2], [0.01, 1])).astype(np.float32)
    measured = inputs.components.observed.any(1)
    rings = Rings(layout.neighbours.nearest, np.where(measured, group, -1), np.exp(model.identity.log_share))
    cells = Cells(
        inputs=inputs.for_encoders(),
        observed=inputs.components.observed,
        covariates=inputs.components.covariates,
        batch=layout.batch.set_categories(model.batches).codes,
        group=group,
        label=layout.label.set_categories(model.labels).codes,
        treatment=treatment,
        response=demean(treatment[:, : len(strength)], layout.strata(group)) * emphasis,
        anchor=np.zeros((len(group), 0), np.float32),
        deviation=np.zeros((len(group), 0), np.float32),
        graph=layout.neighbours.graph,
        attends=model.config.uses_attention,
        rings=rings if model.config.response_weight else None,
    )
    return PreparedCells(layout, inputs, cells)
