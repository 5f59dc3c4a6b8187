"""The keys of a model file. A change to them, or to the network's parameter names, needs a migration.

Migrations are in `_utils/formats.py`.
"""

from collections.abc import Mapping
from typing import Any

from simvi_mo._utils.schema import Codec, Field, Schema, list_of, optional
from simvi_mo.closed_form.components import Compression
from simvi_mo.closed_form.identity import Identity
from simvi_mo.closed_form.niche import NicheSpace
from simvi_mo.closed_form.surroundings import Surroundings
from simvi_mo.data.record import CONFIG, DIAGNOSTICS, HISTORY, KEYS
from simvi_mo.errors import InputError
from simvi_mo.fitting.parts import ClosedFormParts, TrainedParts, new_network
from simvi_mo.plugin import Modality
from simvi_mo.plugin.lifecycle import describe, restore
from simvi_mo.vae.checkpoint import load_weights, weights_of

_COMPRESSION = Schema(Compression, "loadings", "centre", "variance", "covariate_mean", "covariate_scale")
_SURROUNDINGS = Schema(
    Surroundings,
    Field("components", attribute="carried"),
    "centroids", "limit", "message_mean", "weights", "strength", "inflation",
    Field("pull", attribute="self_influence"),
)  # fmt: skip
_CLOSED_FORM = Schema(
    ClosedFormParts,
    Field("modalities", Codec(dump=lambda plugins: {key: describe(plugin) for key, plugin in plugins.items()})),
    "n_trained",
    Field("compressions", list_of(_COMPRESSION)),
    Field("keys", KEYS),
    "preset",
    Field("config", CONFIG),
    "seed",
    "batches",
    "labels",
    Field("identity", Schema(Identity, "centroids", "covariance", "log_share", "offsets", "slopes")),
    Field("surroundings", _SURROUNDINGS),
)
MODEL = Schema(
    TrainedParts,
    *_CLOSED_FORM.fields,
    Field("network", Codec(dump=weights_of)),
    Field("history", HISTORY),
    Field("niche_space", optional(Schema(NicheSpace, "metric", "states", "sharpness", "centre", "axes", "scale"))),
    Field("checks", DIAGNOSTICS),
    "set_aside",
)


def restore_model(stored: dict[str, Any], given: Mapping[str, Modality] | Modality | None, source: str) -> TrainedParts:
    """Undo `MODEL.dump`. The plugins come first, from entry points or `given`, as they build part of the network."""
    given = dict.fromkeys(stored["modalities"], given) if isinstance(given, Modality) else given or {}
    plugins = {key: restore(description, key, given.get(key)) for key, description in stored["modalities"].items()}
    network = new_network(_CLOSED_FORM.load(stored | {"modalities": plugins}))
    try:
        load_weights(network, stored["network"])
    except RuntimeError as error:
        raise InputError(
            f"{source} does not match its plugins' networks. Install the versions that saved it."
        ) from error
    return MODEL.load(stored | {"modalities": plugins, "network": network})
