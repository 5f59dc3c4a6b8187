"""Join the closed-form stage and the autoencoder into `fit` and `Model`. `pipeline.py` lists the stages."""

from simvi_mo.fitting.model import Model, load
from simvi_mo.fitting.pipeline import fit

__all__ = ["Model", "fit", "load"]
