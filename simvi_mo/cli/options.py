"""Turn the options into the arguments of `fit` and `transform`."""

from argparse import Namespace
from copy import copy
from typing import Any

import simvi_mo as smo
from simvi_mo._utils.progress import logger
from simvi_mo.data.access import Data, is_raw, layer_names, modalities_of, own_key, unit_key
from simvi_mo.data.modalities import choose_modalities
from simvi_mo.data.slots import read_fit, spare_key
from simvi_mo.errors import InputError, not_found
from simvi_mo.fitting import Model
from simvi_mo.plugin import Modality

_KEYS = ("spatial_key", "library_key", "batch_key", "labels_key")


def fit_with_options(data: Data, args: Namespace) -> Model:
    modalities = for_fit(data, args)
    logger.info("Fitting %s cells", f"{data.n_obs:,}")
    settings = {
        name: getattr(args, name)
        for name in ("epochs", "penalty_weight", "checkpoint", "one_tissue")
        if getattr(args, name)
    }
    options = {"preset": args.preset, "config": smo.Config(**settings, progress=not args.quiet), "seed": args.seed}
    return smo.fit(data, modalities, **given_keys(data, args), **options, device=args.device)


def set_unit(data: Data, args: Namespace) -> None:
    if args.unit:
        data.uns[unit_key(read_fit(data).keys.spatial_key)] = args.unit


def given_keys(data: Data, args: Namespace, spatial_key: str = "spatial") -> dict[str, Any]:
    if key_added := spare_key(data, args.spatial_key or spatial_key):
        logger.warning("The file has embeddings of its own, so ours end in _%s.", key_added)
    return {name: getattr(args, name) for name in _KEYS if getattr(args, name) is not None} | {"key_added": key_added}


def for_fit(data: Data, args: Namespace) -> dict[str, Modality] | None:
    """Give None if no option departs from what `fit` would choose. Modalities that no option names are kept."""
    if not (args.modality or args.layer or args.skip):
        return None
    plugins: dict = dict.fromkeys(modalities_of(data))
    for option in args.modality:
        key, named, plugin = option.rpartition("=")
        if not named and len(plugins) > 1:
            raise InputError(f"Say which of {list(plugins)} it reads: --modality KEY={plugin}. --skip leaves one out.")
        plugins[own_key(data, key if named else None)] = plugin
    for key in args.skip:
        plugins.pop(own_key(data, key), None)
    chosen = choose_modalities(data, plugins, args.preset)
    for key, layer in _layers(data, args.layer).items():
        if key in chosen:
            chosen[key].layer = layer
    return chosen


def for_transform(data: Data, model: Model, args: Namespace) -> dict[str, Modality] | None:
    """Give None without --layer. `transform` takes only the layer from each instance."""
    chosen = {}
    for key, layer in _layers(data, args.layer).items():
        chosen[key] = copy(model.modalities.get(key) or next(iter(model.modalities.values())))
        chosen[key].layer = layer
    return chosen or None


def _layers(data: Data, options: list[str]) -> dict[str, str | None]:
    modalities = modalities_of(data)
    layers: dict[str, str | None] = {}
    for option in sorted(options, key=lambda option: "=" in option):
        key, named, layer = option.rpartition("=")
        keys = [own_key(data, key)] if named else list(modalities)
        holders = [
            key for key in keys if layer == "X" or layer in modalities[key].layers or is_raw(modalities[key], layer)
        ]
        if not holders:
            raise not_found(
                layer, "the layers", ["X", *(name for key in keys for name in layer_names(modalities[key]))]
            )
        layers |= dict.fromkeys(holders, None if layer == "X" else layer)
    return layers
