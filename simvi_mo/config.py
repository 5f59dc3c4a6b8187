"""Every setting of `fit` that is not a key into the data."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, Literal, get_args, get_type_hints

from simvi_mo.errors import InputError, not_found


@dataclass(frozen=True, kw_only=True)
class Config:
    """Settings for `fit`. Those that you pass override the preset's.

    Parameters
    ----------
    graph
        How cells are linked: ``"knn"``, ``"radius"`` or ``"delaunay"``.
    n_neighbors
        For ``graph="knn"``, the number of nearest cells to link.
    radius
        For ``graph="radius"``, the longest link, in the unit of the coordinates.
    one_tissue
        Skip the check for sections that share a coordinate frame.
    n_components
        Principal components kept per modality.
    group_resolution
        Leiden resolution of the identity groups.
    n_intrinsic, n_spatial, n_hidden, n_decoder_hidden
        Widths of the two embeddings and of the hidden layers.
    encode_components
        Whether encoders read the components, or every feature.
    layers
        ``"shortcut"`` gives the encoder a linear path and little noise at the start. ``"scvi"`` is the paper's stack.
    attention, self_query
        Whether the spatial encoder has graph attention, and whether that also sees the cell itself, which leaks it into
        its own spatial state. The second implies the first.
    wide_context
        Whether the spatial encoder also reads the treatment, which summarises 60 neighbours.
    response_weight
        How firmly the spatial embedding alone must predict a cell's profile. That trains the hidden layer which learns
        thresholds and interactions. With 0, the layer is left out.
    group_prior
        Whether each identity group has its own prior mean.
    penalty, penalty_weight
        What keeps space out of the intrinsic embedding: ``"within_group"``, its mean R² on the response directions, or
        the paper's ``"mmd"`` or ``"mi"``. The weight defaults to 15, 1000 and 5 for these.
    anchor_weight
        How firmly the embeddings must keep the axes that tell fine cell states apart.
    intrinsic_kl_weight, spatial_kl_weight, anneal_share
        KL weights. They and the penalty rise from zero over this share of training.
    modality_dropout
        The chance that a cell's whole modality is hidden from the encoder.
    pretrain_share, permutation_rate
        For this share of training, this share of inputs is permuted across cells.
    epochs
        Passes over the cells. By default, enough for 200 to 400 steps.
    batch_size, learning_rate, schedule, weight_decay
        Of Adam. The batch size is in cells per process, and the schedule is ``"one_cycle"`` or ``"constant"``.
    max_gradient_norm
        A longer gradient is scaled down to this. None for no limit.
    validation_share
        The share of tiles held out.
    checkpoint, checkpoint_every
        A file to which training is saved every so many steps, and from which it resumes.
    progress
        Show progress bars.

    Examples
    --------
    >>> config = smo.Config(graph="radius", radius=30, epochs=50)  # for smo.fit(mdata, config=config)
    >>> config.n_intrinsic
    20
    """

    graph: Literal["knn", "radius", "delaunay"] = "knn"
    n_neighbors: int = 10
    radius: float | None = None
    one_tissue: bool = False
    n_components: int = 64
    group_resolution: float = 1.5
    n_intrinsic: int = 20
    n_spatial: int = 20
    n_hidden: int = 128
    n_decoder_hidden: int = 64
    encode_components: bool = True
    layers: Literal["shortcut", "scvi"] = "shortcut"
    attention: bool = False
    self_query: bool = False
    wide_context: bool = True
    response_weight: float = 8.0
    group_prior: bool = False
    penalty: Literal["within_group", "mmd", "mi"] = "within_group"
    penalty_weight: float | None = None
    anchor_weight: float = 6.0
    intrinsic_kl_weight: float = 0.3
    spatial_kl_weight: float = 0.1
    anneal_share: float = 0.2
    modality_dropout: float = 0.2
    pretrain_share: float = 0.0
    permutation_rate: float = 0.25
    epochs: int | None = None
    batch_size: int = 256
    learning_rate: float = 1e-2
    schedule: Literal["one_cycle", "constant"] = "one_cycle"
    weight_decay: float = 0.0
    max_gradient_norm: float | None = 100.0
    validation_share: float = 0.1
    checkpoint: str | os.PathLike[str] | None = None
    checkpoint_every: int = 100
    progress: bool = True

    def __new__(cls, **given: Any) -> Config:
        names = [field.name for field in fields(cls)]
        for name in given.keys() - set(names):
            raise not_found(name, "Config", names)
        config = super().__new__(cls)
        # Remembered so that a setting that equals the default can still override a preset.
        config.__dict__["_given"] = given
        return config

    def __post_init__(self) -> None:
        for name, hint in get_type_hints(Config).items():
            value = getattr(self, name)
            choices = [choice for choice in get_args(hint) if isinstance(choice, str)]
            if choices and value not in choices:
                raise not_found(value, f"the choices of {name}", choices)
            if hint in (int, int | None) and value is not None and not (hasattr(value, "__index__") and value >= 1):
                raise InputError(f"{name} must be a whole number of at least 1, not {value!r}.")
            upper = 1 if name.endswith(("_share", "_dropout", "permutation_rate")) else float("inf")
            if (
                hint in (float, float | None)
                and value is not None
                and not (hasattr(value, "real") and 0 <= value < upper)
            ):
                raise InputError(f"{name} must be at least 0 and below {upper}, not {value!r}.")
        if (self.graph == "radius") != bool(self.radius):
            raise InputError("graph='radius' and a radius go together. Pass both, or neither.")

    @property
    def uses_attention(self) -> bool:
        return self.attention or self.self_query

    def as_dict(self) -> dict[str, Any]:
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        return values | {"checkpoint": self.checkpoint and os.fspath(self.checkpoint)}


PRESETS: dict[str, dict[str, Any]] = {
    "default": {},
    "paper": {
        "n_decoder_hidden": 128,
        "encode_components": False,
        "layers": "scvi",
        "attention": True,
        "self_query": True,
        "wide_context": False,
        "response_weight": 0.0,
        "penalty": "mmd",
        "anchor_weight": 0.0,
        "intrinsic_kl_weight": 1.0,
        "spatial_kl_weight": 0.01,
        "anneal_share": 0.5,
        "pretrain_share": 0.25,
        "epochs": 100,
        "batch_size": 500,
        "learning_rate": 1e-3,
        "schedule": "constant",
        "weight_decay": 1e-4,
        "max_gradient_norm": None,
    },
}


def resolve_config(preset: str, config: Config | Mapping[str, Any] | None) -> Config:
    if preset not in PRESETS:
        raise not_found(preset, "the presets", PRESETS)
    return Config(**PRESETS[preset] | (config.__dict__["_given"] if isinstance(config, Config) else dict(config or {})))
