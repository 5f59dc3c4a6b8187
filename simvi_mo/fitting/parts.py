"""What a model holds after the closed-form stage, and after training. `Model` adds the methods that users call."""

from __future__ import annotations

from dataclasses import dataclass, field

import pandas as pd
import torch

from simvi_mo.closed_form.identity import Identity
from simvi_mo.closed_form.niche import NicheSpace
from simvi_mo.closed_form.separation import Separation
from simvi_mo.closed_form.surroundings import Surroundings
from simvi_mo.config import Config
from simvi_mo.data.layout import Layout
from simvi_mo.data.record import Keys, Settings
from simvi_mo.diagnostics import Diagnostics
from simvi_mo.fitting.sources import Preprocessing, reads_components
from simvi_mo.vae.distributed import private_randomness
from simvi_mo.vae.network import Network


@dataclass(repr=False, eq=False)
class ClosedFormParts(Preprocessing):
    """All that a fit learns before it trains the network."""

    keys: Keys
    preset: str
    config: Config
    seed: int
    batches: list[str]
    labels: list[str]
    identity: Identity
    surroundings: Surroundings


@dataclass(repr=False, eq=False)
class TrainedParts(ClosedFormParts):
    """All that a model holds. After a failed training, all that follows the network is empty."""

    network: Network
    history: pd.DataFrame = field(default_factory=pd.DataFrame)
    niche_space: NicheSpace | None = None
    checks: Diagnostics | None = None
    set_aside: dict[str, int] = field(default_factory=dict)


def closed_form_parts(
    settings: Settings, layout: Layout, preprocessing: Preprocessing, separation: Separation
) -> ClosedFormParts:
    return ClosedFormParts(
        **vars(preprocessing),
        keys=settings.keys,
        preset=settings.preset,
        config=settings.config,
        seed=settings.seed,
        batches=list(layout.batch.categories),
        labels=list(layout.label.categories),
        identity=separation.identity,
        surroundings=separation.surroundings,
    )


def new_network(model: ClosedFormParts) -> Network:
    """Build the network with the starting weights that the model's seed gives."""
    config, trained = model.config, list(model.modalities.values())[: model.n_trained]
    compressions = model.compressions[: model.n_trained]
    widths = [
        compression.loadings.shape[1 if reads_components(modality, config) else 0]
        for modality, compression in zip(trained, compressions, strict=True)
    ]
    with private_randomness(model.seed, torch.device("cpu")):
        return Network(
            config,
            [modality.encoder(width, config.n_hidden) for modality, width in zip(trained, widths, strict=True)],
            [modality.decoder(config.n_decoder_hidden) for modality in trained],
            n_covariates=[len(compression.covariate_mean) for compression in compressions],
            n_batches=len(model.batches),
            n_groups=len(model.identity.centroids),
            n_anchor=min(config.n_intrinsic, model.identity.centroids.shape[1]),
            n_components=model.identity.centroids.shape[1],
            n_labels=len(model.labels),
            n_treatment=model.surroundings.weights.shape[2],
        ).eval()
