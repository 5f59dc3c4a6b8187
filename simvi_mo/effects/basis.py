"""The part of an effect that is linear in the treatment or, in the paper's modes, in archetype weights."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from simvi_mo._utils.arrays import chunks, levels


@dataclass
class Basis:
    """Rows of the effect model: the residual treatment, with slopes by class and along the moderators."""

    treatment: np.ndarray
    moderators: np.ndarray
    classes: np.ndarray

    def rows(self, cells: Any) -> np.ndarray:
        """Give the treatment, then its product with each moderator."""
        treatment, moderators = self.treatment[cells], self.moderators[cells]
        products = moderators[:, :, None] * treatment[:, None]
        return np.hstack([treatment, products.reshape(len(treatment), moderators.shape[1] * treatment.shape[1])])

    def effects(self, cells: np.ndarray, coefficients: np.ndarray) -> np.ndarray:
        """Give cells × features from (classes, then moderators) × directions × features."""
        effects = np.empty((len(cells), coefficients.shape[2]), np.float32)
        shared = coefficients[len(coefficients) - self.moderators.shape[1] :]
        for code, own in levels(self.classes[cells]) if effects.size else []:
            slopes = np.concatenate([coefficients[code : code + 1], shared]).reshape(-1, coefficients.shape[2])
            own = np.arange(len(cells))[own]
            for part in chunks(len(own)):
                effects[own[part]] = self.rows(cells[own[part]]) @ slopes
        return effects
