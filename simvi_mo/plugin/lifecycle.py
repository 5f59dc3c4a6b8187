"""The core's side of the contract: fit a copy of a modality, store it, and bring it back."""

from __future__ import annotations

from copy import copy, deepcopy
from typing import TYPE_CHECKING, Any, TypedDict

import numpy as np

from simvi_mo._utils.additive import AdditiveScale
from simvi_mo._utils.archives import pack
from simvi_mo.errors import PluginError
from simvi_mo.plugin import registry
from simvi_mo.plugin.contract import Modality

if TYPE_CHECKING:
    from anndata import AnnData

#: A fitted plugin as models and annotated data store it. A change to these keys needs a migration of both.
PluginDescription = TypedDict(
    "PluginDescription",
    {
        "name": str | None,
        "package": str | None,
        "class": str,
        "options": dict[str, Any],
        "features": list[str],
        "state": dict[str, Any],
    },
)

# Classes that callers passed as instances, so that this process can restore them without being told again.
_given_classes: dict[str, type[Modality]] = {}


def resolve(choice: str | Modality) -> Modality:
    """Give an unshared instance for a name or for the caller's own instance."""
    if isinstance(choice, str):
        return registry.modality(choice)
    if isinstance(choice, type):
        raise PluginError(f"Pass an instance, not a class: {choice.__name__}().")
    if not isinstance(choice, Modality):
        raise PluginError(f"{choice!r} is not a modality. Pass a plugin's name or an instance of a Modality subclass.")
    registry.require_compatible(type(choice), type(choice).__name__)
    _given_classes[_class_path(type(choice))] = type(choice)
    return deepcopy(choice)


def fit_modality(unfitted: Modality, adata: AnnData, seed: int) -> Modality:
    """Give a copy that is fitted to `adata`."""
    modality = copy(unfitted)
    modality.state = {}
    modality.features = list(adata.var_names)
    modality.validate(adata)
    modality.fit(adata, seed)
    try:
        pack([_options(modality), modality.state])
    except TypeError as error:
        raise PluginError(f"The options or state of {type(modality).__name__} could not be saved. {error}") from error
    return modality


def describe(modality: Modality) -> PluginDescription:
    """Give arrays and JSON from which `restore` rebuilds a fitted modality."""
    cls = type(modality)
    entries = (entry for rivals in registry.installed().values() for entry in rivals)
    entry = next((entry for entry in entries if _provides(entry.module, entry.attr, cls)), None)
    return {
        "name": entry.name if entry else None,
        "package": registry.package_of(entry) if entry else None,
        "class": _class_path(cls),
        "options": _options(modality),
        "features": modality.features,
        "state": modality.state,
    }


def restore(description: PluginDescription, key: str, given: str | Modality | None = None) -> Modality:
    """Rebuild a modality from an installed entry point or the caller's instance, never by importing a stored name."""
    name, what = description["name"], repr(key) if key else "X"
    if given is not None:
        modality = resolve(given)
        if not is_instance_of(modality, description):
            found = type(modality).__name__
            raise PluginError(f"{what} was fitted with {description['class']}, not with {found}. Pass that plugin.")
    elif name is not None and name in registry.installed():
        modality = registry.modality(name, **description["options"])
    elif description["class"] in _given_classes:
        modality = _given_classes[description["class"]](**description["options"])
    else:
        install = (
            f"Install it with `pip install {description['package']}`, or in Python pass" if name else "In Python, pass"
        )
        raise PluginError(
            f"{what} was fitted with the plugin {name or description['class']!r}, which is not installed. "
            f"{install} an instance as modalities={f'{{{key!r}: ...}}' if key else '...'}."
        )
    for option, value in description["options"].items():
        # New data may keep the same measurements in another layer; other options shaped the fitted state.
        if given is None or option != "layer":
            setattr(modality, option, value)
    modality.features, modality.state = description["features"], description["state"]
    return modality


def is_instance_of(choice: str | Modality, description: PluginDescription) -> bool:
    """Go by the bare name, since a class may move from a notebook into a package."""
    return description["class"].rpartition(".")[2] in [base.__name__ for base in type(resolve(choice)).__mro__]


def additive_scale_of(modality: Modality, covariates: np.ndarray) -> AdditiveScale | None:
    return modality.additive_scale(covariates) if _describes_outcome(modality, "additive_scale") else None


def outcome_unit_of(modality: Modality) -> str | None:
    return modality.outcome_unit() if _describes_outcome(modality, "outcome_unit") else None


def _describes_outcome(modality: Modality, method: str) -> bool:
    """An inherited method does not, if the plugin has since replaced `outcome`."""
    return method in vars(next(cls for cls in type(modality).__mro__ if {"outcome", method} & vars(cls).keys()))


def _options(modality: Modality) -> dict[str, Any]:
    return {name: getattr(modality, name) for name in registry.option_names(type(modality))}


def _provides(module: str, attribute: str, cls: type) -> bool:
    return attribute == cls.__qualname__ and f"{cls.__module__}.".startswith(f"{module}.")


def _class_path(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"
