"""Plots. Those with one panel take and return an Axes; the others take a list of them and return the Figure."""

from simvi_mo.pl.drivers import dose_response
from simvi_mo.pl.effects import archetypes, effect, effect_by_group, positivity
from simvi_mo.pl.features import calibration, ligand_receptor, r2
from simvi_mo.pl.fit import embedding, training
from simvi_mo.pl.regulation import logo, motif_volcano, volcano
from simvi_mo.pl.space import graph, niches, tissue

__all__ = [
    "archetypes", "calibration", "dose_response", "effect", "effect_by_group", "embedding", "graph", "ligand_receptor",
    "logo", "motif_volcano", "niches", "positivity", "r2", "tissue", "training", "volcano",
]  # fmt: skip
