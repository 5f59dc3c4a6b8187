"""Find modalities by name among installed entry points, importing only the one asked for."""

import os
import sys
from collections import defaultdict
from dataclasses import fields
from functools import lru_cache
from importlib.metadata import EntryPoint, entry_points
from typing import Any

from simvi_mo.errors import PluginError, not_found
from simvi_mo.plugin.contract import API_VERSION, Modality

GROUP = "simvi_mo.modalities"


def installed() -> dict[str, list[EntryPoint]]:
    """List entry points by name, without importing any."""
    folders = (folder or "." for folder in sys.path)
    return _scan(tuple((folder, os.stat(folder).st_mtime_ns) for folder in folders if os.path.exists(folder)))


@lru_cache(1)
def _scan(import_path: tuple[tuple[str, int], ...]) -> dict[str, list[EntryPoint]]:
    """Reading every package's metadata is slow, so it is repeated only when a folder of `import_path` has changed."""
    found = defaultdict(list)
    for entry in entry_points(group=GROUP):
        found[entry.name].append(entry)
    return dict(sorted(found.items()))


def package_of(entry: EntryPoint) -> str:
    return entry.dist.name if entry.dist else entry.module


def modality(name: str, /, **options: Any) -> Modality:
    """Make an installed modality plugin with options.

    Parameters
    ----------
    name
        ``"rna"``, ``"atac"``, ``"protein"``, ``"continuous"``, or any other that ``simvi-mo plugins`` lists.
    **options
        The parameters of that plugin's class.

    Returns
    -------
    An unfitted `Modality`, for the `modalities` of `fit`.

    Examples
    --------
    >>> smo.modality("rna", layer="counts", likelihood="nb").likelihood
    'nb'
    """
    cls = modality_class(name)
    for option in options.keys() - option_names(cls):
        raise not_found(option, f"the options of modality {name!r}", option_names(cls))
    return cls(**options)


def option_names(cls: type[Modality]) -> list[str]:
    return [field.name for field in fields(cls) if field.init]


def modality_class(name: str) -> type[Modality]:
    available = installed()
    if name not in available:
        remedy = "Install the package that provides it, or pass a Modality instance."
        raise PluginError(str(not_found(name, "the installed modalities", available, remedy)))
    entry, *rivals = available[name]
    if rivals:
        packages = " and ".join(sorted(package_of(each) for each in available[name]))
        raise PluginError(f"The modality {name!r} is provided by both {packages}. Uninstall one, or pass an instance.")
    source = f"The modality {name!r} from {package_of(entry)}"
    try:
        cls = entry.load()
    except Exception as error:
        raise PluginError(f"{source} failed to import: {error!r}. Repair or reinstall that package.") from error
    require_compatible(cls, source)
    return cls


def require_compatible(cls: Any, source: str) -> None:
    if not (isinstance(cls, type) and issubclass(cls, Modality)):
        raise PluginError(f"{source} is not a subclass of simvi_mo.plugin.Modality. Make it one.")
    for method in cls.__abstractmethods__:
        raise PluginError(f"{source} lacks the method {method}. Write it.")
    version = getattr(cls, "api_version", None)
    if not isinstance(version, int):
        raise PluginError(f"{source} declares no API version. Add `api_version = {API_VERSION}` to its class.")
    if version != API_VERSION:
        remedy = "Install a newer simvi-mo" if version > API_VERSION else "Install a newer release of the plugin"
        raise PluginError(f"{source} is written for plugin API {version}, but this is API {API_VERSION}. {remedy}.")
