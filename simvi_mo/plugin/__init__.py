"""The modality contract: all that a plugin may import from simvi_mo."""

from simvi_mo._utils.additive import AdditiveScale
from simvi_mo._utils.decomposition import fit_lsi, leading_components, project, tf_idf
from simvi_mo._utils.matrices import Matrix, column_moments, log_normalise, row_totals
from simvi_mo.errors import InputError
from simvi_mo.plugin.contract import API_VERSION, Modality
from simvi_mo.plugin.counts import require_counts
from simvi_mo.plugin.decoders import GaussianDecoder, Target
from simvi_mo.plugin.registry import modality

__all__ = [
    "API_VERSION", "AdditiveScale", "GaussianDecoder", "InputError", "Matrix", "Modality", "Target", "column_moments",
    "fit_lsi", "leading_components", "log_normalise", "modality", "project", "require_counts", "row_totals", "tf_idf",
]  # fmt: skip
