"""Separate what a cell is from where it is, in any mix of spatial omics modalities."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from simvi_mo.errors import InputError
from simvi_mo.version import __version__

if TYPE_CHECKING:
    from simvi_mo import datasets, effects, io, pl, plugin, report, testing, tl
    from simvi_mo.config import Config
    from simvi_mo.effects import Effects, load_effects
    from simvi_mo.fitting import Model, fit, load
    from simvi_mo.plugin import modality
    from simvi_mo.tl.effects import spatial_effects

# Resolved on first use, so that importing the package does not import torch.
_SUBMODULES = {"datasets", "effects", "io", "pl", "plugin", "report", "testing", "tl"}
_HOMES = {
    "Config": "config",
    "Effects": "effects",
    "Model": "fitting",
    "fit": "fitting",
    "load": "fitting",
    "load_effects": "effects",
    "modality": "plugin",
    "spatial_effects": "tl.effects",
}

__all__ = [
    "Config", "Effects", "InputError", "Model", "__version__", "datasets", "effects", "fit", "io", "load",
    "load_effects", "modality", "pl", "plugin", "report", "spatial_effects", "testing", "tl",
]  # fmt: skip


def __getattr__(name: str) -> Any:
    if name in _SUBMODULES:
        return import_module(f"simvi_mo.{name}")
    if name in _HOMES:
        return getattr(import_module(f"simvi_mo.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'simvi_mo' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
