"""Plots. Those with one panel take and return an Axes; the others take a list of them and return the Figure."""

from simvi_mo.pl.drivers import dose_response
from simvi_mo.pl.effects import archetypes, effect, effect_by_group, positivity
from simvi_mo.pl.features import calibration, comparison, ligand_receptor, r2
from simvi_mo.pl.fit import embedding, training
from simvi_mo.pl.overview import spill_over, types_by_drivers
from simvi_mo.pl.regulation import logo, motif_volcano, volcano
from simvi_mo.pl.space import graph, niches, tissue

__all__ = [
    "archetypes", "calibration", "comparison", "dose_response", "effect", "effect_by_group", "embedding", "graph",
    "ligand_receptor", "logo", "motif_volcano", "niches", "positivity", "r2", "spill_over", "tissue", "training",
    "types_by_drivers", "volcano",
]  # fmt: skip
