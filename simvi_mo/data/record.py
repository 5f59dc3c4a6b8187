"""What a fit records about itself, and the keys under which it is stored.

A change to those keys needs a migration in `_utils/formats.py`: of models too, for the parts that they share.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from simvi_mo._utils.schema import Codec, Field, Schema, optional
from simvi_mo.config import Config
from simvi_mo.diagnostics import Diagnostics
from simvi_mo.version import __version__

if TYPE_CHECKING:
    from simvi_mo.plugin.lifecycle import PluginDescription


@dataclass(frozen=True)
class Keys:
    """Where in the data a fit looks, as `fit` describes."""

    spatial_key: str = "spatial"
    library_key: str | None = None
    batch_key: str | None = None
    labels_key: str | None = None
    graph_key: str | None = None


@dataclass(frozen=True)
class Settings:
    """All that the caller of `fit` chose, but for the modalities, and the release that ran it."""

    keys: Keys
    preset: str
    config: Config
    seed: int
    version: str = __version__

    def by_name(self) -> dict[str, Any]:
        """Give them as one flat dict, as users read them."""
        own = {"preset": self.preset, "seed": self.seed, "version": self.version}
        return KEYS.dump(self.keys) | own | CONFIG.dump(self.config)

    @classmethod
    def from_names(cls, named: dict[str, Any]) -> Settings:
        return cls(KEYS.load(named), named["preset"], CONFIG.load(named), named["seed"], named["version"])


@dataclass(frozen=True, eq=False)
class FitRecord:
    """The part of a fit's results that does not go by cell."""

    settings: Settings
    #: By key in the data, with "" for an AnnData. The first `n_trained` trained the model.
    modalities: dict[str, PluginDescription]
    n_trained: int
    #: For each identity group, the set of overlapping groups that it belongs to.
    overlap_sets: np.ndarray
    #: For each response direction, by how much learning it inflates a test's variance.
    inflation: np.ndarray
    #: The number of cells that ``X_niche`` pools. None if release 0.1.0 wrote it.
    niche_scale: float | None
    #: By modality, `Measurements.richest_level` over the identity groups, and those groups' shares of the cells.
    richest_groups: dict[str, np.ndarray]
    group_shares: np.ndarray
    #: For each identity group, the type that it belongs to in all files of a cohort. Empty for data on their own.
    joined_groups: np.ndarray
    #: For modalities whose samples differ in their panels, the plugins of `Measurements.widened`.
    widened: dict[str, PluginDescription]
    set_aside: dict[str, int]
    history: pd.DataFrame
    #: None if training did not finish.
    diagnostics: Diagnostics | None


KEYS = Schema(Keys, "spatial_key", "library_key", "batch_key", "labels_key", "graph_key")
CONFIG = Schema(
    Config,
    "graph", "n_neighbors", "radius", "one_tissue", "n_components", "group_resolution",
    "n_intrinsic", "n_spatial", "n_hidden", "n_decoder_hidden", "encode_components", "layers", "attention",
    "self_query", "wide_context", "response_weight", "group_prior", "penalty", "penalty_weight", "anchor_weight",
    "intrinsic_kl_weight", "spatial_kl_weight", "anneal_share", "modality_dropout", "pretrain_share",
    "permutation_rate", "epochs", "batch_size", "learning_rate", "schedule", "weight_decay", "max_gradient_norm",
    "validation_share",
    Field("checkpoint", Codec(lambda path: None)),  # a path means nothing to whoever gets the file
    "checkpoint_every", "progress",
)  # fmt: skip
HISTORY = Codec(lambda history: history.to_dict("list"), pd.DataFrame)
DIAGNOSTICS = optional(
    Schema(
        Diagnostics,
        "late_gain", "surroundings_gain", "surroundings_z", "n_directions", "leak", "batch_mixing", "modality_shares",
    ),
    absent={},
)  # fmt: skip
RECORD = Schema(
    FitRecord,
    Field("params", Codec(Settings.by_name, Settings.from_names), attribute="settings"),
    "modalities",
    Field("families", attribute="overlap_sets"),
    "n_trained",
    "inflation",
    "niche_scale",
    "richest_groups",
    "group_shares",
    "joined_groups",
    "widened",
    "set_aside",
    Field("history", HISTORY),
    Field("diagnostics", DIAGNOSTICS),
)
