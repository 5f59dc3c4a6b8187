"""The version of each stored format, and the one place for migrations.

To change what a schema stores, append a function to the format's list here. That raises its version by one.
"""

from collections.abc import Callable
from typing import Any, Literal, TypeAlias

import numpy as np

from simvi_mo.errors import InputError

Format = Literal["model", "effects", "checkpoint", "annotation"]
#: Takes the dicts, lists and arrays that one version stores, and gives those of the next. It builds none of our
#: classes, as they will have changed again, and leaves its input as it is, which may be the user's own arrays.
Migration: TypeAlias = Callable[[dict[str, Any]], dict[str, Any]]


def _effects_gain_types(stored: dict[str, Any]) -> dict[str, Any]:
    """Version 1 tested features over all types, and its effects lie wholly in the basis."""
    kinds = {"feature": "O", "cell_type": "O", "n_cells": "i8", "n_detected": "i8", "r2_spatial": "d", "pval": "d"}
    kinds |= {"qval": "d", "call": "O", "spill_share": "d", "spill_source": "O", "identity_share": "d", "note": "O"}
    nothing = np.zeros(0, int)
    return stored | {
        "by_type": {"index": [], "data": {name: np.zeros(0, kind) for name, kind in kinds.items()}},
        "cell_type": {"codes": np.full(len(stored["rows"]), -1), "names": []},
        "patterns": {"parts": [], "position": np.zeros((0, 0), np.float32), "piece": nothing, "strata": nothing},
    }


def _effects_gain_drivers(stored: dict[str, Any]) -> dict[str, Any]:
    """Version 2 looked for no drivers, and kept no obs columns."""
    by_type = stored["by_type"]
    unknown = {name: np.full(len(by_type["index"]), "", object) for name in ("driver", "direction")}
    return stored | {"by_type": by_type | {"data": by_type["data"] | unknown}, "drivers": None, "labels": []}


#: What the settings that version 2 added were in every fit of version 1.
_FIRST_SETTINGS = {"attention": True, "response_weight": 0.0, "max_gradient_norm": 100.0}


def _model_gains_scale(stored: dict[str, Any]) -> dict[str, Any]:
    """Version 1 had attention weights under other names, and niche axes of the two embeddings alone."""
    network, config = dict(stored["network"]), stored["config"] | _FIRST_SETTINGS
    for part in ("weight", "bias"):
        value = network[f"attention.layer.lin_l.{part}"] = network.pop(f"attention.value.{part}")
        network[f"attention.layer.lin_r.{part}"] = network.pop(f"attention.query.{part}", np.zeros_like(value))
    network["attention.layer.att"] = network.pop("attention.score.weight")[None]
    network["attention.layer.bias"] = np.zeros_like(value)
    if (niche := stored["niche_space"]) is not None:
        n_components, identity = stored["identity"]["centroids"].shape[1], slice(0, -config["n_spatial"])
        axes = niche["axes"][identity]
        niche = niche | {
            "metric": np.eye(config["n_intrinsic"], dtype=np.float32),
            "centre": np.pad(niche["centre"][identity], (n_components, 0)),
            "axes": np.pad(axes[:, axes.any(0)], ((n_components, 0), (0, 0))),
            "scale": 100.0,  # about what it pooled everywhere
        }
    return stored | {"config": config, "network": network, "niche_space": niche}


def _annotation_gains_scale(stored: dict[str, Any]) -> dict[str, Any]:
    """Version 1 kept neither the niche axes before pooling nor their scale."""
    record = stored["record"]
    return stored | {"record": record | {"params": record["params"] | _FIRST_SETTINGS, "niche_scale": None}}


def _annotation_gains_witnesses(stored: dict[str, Any]) -> dict[str, Any]:
    """Version 2 kept nothing of the measured values. Columns that its cell table lacks are read as empty."""
    return stored | {"record": stored["record"] | {"richest_groups": {}, "group_shares": np.zeros(0)}}


def _annotation_gains_cohorts(stored: dict[str, Any]) -> dict[str, Any]:
    """In version 3, all cells were in one object and had one panel."""
    return stored | {"record": stored["record"] | {"joined_groups": np.zeros(0, int), "widened": {}}}


#: The first of each list leads from version 1 to version 2.
MIGRATIONS: dict[Format, list[Migration]] = {
    "model": [_model_gains_scale],
    "effects": [_effects_gain_types, _effects_gain_drivers],
    "checkpoint": [],
    "annotation": [_annotation_gains_scale, _annotation_gains_witnesses, _annotation_gains_cohorts],
}


def newest_version(kind: Format) -> int:
    return 1 + len(MIGRATIONS[kind])


def require_readable(kind: Format, version: int, source: str) -> None:
    """Refuse a format from a later release."""
    if version > (newest := newest_version(kind)):
        raise InputError(
            f"{source} has format version {version}, newer than this release's {newest}. Upgrade simvi-mo."
        )


def migrate(stored: dict[str, Any], kind: Format, version: int) -> dict[str, Any]:
    """Bring what a readable `version` stored up to the newest."""
    for migration in MIGRATIONS[kind][version - 1 :]:
        stored = migration(stored)
    return stored
