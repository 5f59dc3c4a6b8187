"""Simulated multi-omics tissue whose intrinsic and spatial causes are known."""

from simvi_mo.datasets.genome import simulate_genome
from simvi_mo.datasets.simulation import simulate

__all__ = ["simulate", "simulate_genome"]
