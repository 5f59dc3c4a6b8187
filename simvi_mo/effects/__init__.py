"""Spatial effects on any per-cell quantity, from plain arrays."""

from simvi_mo.effects.archetypes import Archetypes
from simvi_mo.effects.from_arrays import estimate
from simvi_mo.effects.result import Effects, load_effects

__all__ = ["Archetypes", "Effects", "estimate", "load_effects"]
