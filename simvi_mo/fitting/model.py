"""A trained model: embed cells with it, save it and load it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import pandas as pd
import torch
from scipy import sparse

from simvi_mo._utils.archives import read_archive, write_archive
from simvi_mo._utils.files import PathLike
from simvi_mo.closed_form.components import Compression
from simvi_mo.closed_form.identity import Identity
from simvi_mo.closed_form.niche import NicheSpace
from simvi_mo.closed_form.surroundings import Surroundings
from simvi_mo.config import Config
from simvi_mo.data.access import Data
from simvi_mo.data.layout import Keys
from simvi_mo.data.modalities import ModalityChoice
from simvi_mo.data.slots import Slots
from simvi_mo.diagnostics import Diagnostics
from simvi_mo.errors import InputError
from simvi_mo.fitting import embedding, new_data
from simvi_mo.fitting.inputs import reads_components
from simvi_mo.plugin import Modality, lifecycle
from simvi_mo.vae.checkpoint import load_weights, weights_of
from simvi_mo.vae.distributed import pick_device, plain_torch, private_randomness
from simvi_mo.vae.network import Network


@dataclass(repr=False, eq=False)
class Model:
    """What `fit` and `load` return.

    Attributes
    ----------
    modalities
        The fitted plugins by key. The first `n_trained` trained the model; the rest only serve as outcomes.
    history
        Losses per cell at ten points of training.
    set_aside
        Counts of the training cells and features that needed special treatment, by reason.
    """

    modalities: dict[str, Modality]
    n_trained: int
    keys: Keys
    preset: str
    config: Config
    seed: int
    batches: list[str]
    labels: list[str]
    compressions: list[Compression]
    identity: Identity
    surroundings: Surroundings
    niche_space: NicheSpace | None = None
    history: pd.DataFrame = field(default_factory=pd.DataFrame)
    set_aside: dict[str, int] = field(default_factory=dict)
    checks: dict[str, Any] = field(default_factory=dict)
    network: Network = field(init=False)

    def __post_init__(self) -> None:
        config, trained = self.config, list(self.modalities.values())[: self.n_trained]
        widths = [
            compression.loadings.shape[1 if reads_components(modality, config) else 0]
            for modality, compression in zip(trained, self.compressions, strict=False)
        ]
        with private_randomness(self.seed, torch.device("cpu")):
            self.network = Network(
                config,
                [modality.encoder(width, config.n_hidden) for modality, width in zip(trained, widths, strict=True)],
                [modality.decoder(config.n_decoder_hidden) for modality in trained],
                n_covariates=[len(compression.covariate_mean) for compression in self.compressions[: self.n_trained]],
                n_batches=len(self.batches),
                n_groups=len(self.identity.centroids),
                n_anchor=min(config.n_intrinsic, self.identity.centroids.shape[1]),
                n_labels=len(self.labels),
                n_treatment=self.surroundings.weights.shape[2],
            ).eval()

    def __repr__(self) -> str:
        plugins = ", ".join(f"{key or 'X'}: {type(modality).__name__}" for key, modality in self.modalities.items())
        return f"<simvi_mo.Model ({plugins}), preset {self.preset!r}, {len(self.identity.centroids)} identity groups>"

    @plain_torch()
    def transform(
        self,
        data: Data,
        *,
        modalities: ModalityChoice = None,
        key_added: str | None = None,
        one_tissue: bool = False,
        device: str = "auto",
        **keys: str | None,
    ) -> Data:
        """Embed `data` in place, writing the same slots as `fit`, and return it.

        Features are matched by name, and up to a fifth may be absent. A batch that the model has not seen is shifted
        onto the trained identity groups. A whole modality may be absent.

        Parameters
        ----------
        modalities
            Only needed where the measurements are in another layer: ``{"rna": smo.modality("rna", layer="raw")}``.
        one_tissue
            Skip the check for sections that share a coordinate frame.
        **keys
            `spatial_key`, `library_key`, `batch_key`, `labels_key` or `graph_key`, where they differ from `fit`'s.
        """
        Slots(key_added).require_spared(keys.get("spatial_key") or self.keys.spatial_key)
        prepared = new_data.prepare(self, data, modalities, one_tissue, keys)
        embedding.annotate(self, data, prepared, embedding.embed(self, prepared, pick_device(device)), key_added)
        return data

    @plain_torch()
    def attention(self, data: Data, *, device: str = "auto", **keys: str | None) -> sparse.csr_matrix:
        """Give the cells × cells matrix whose row i holds the weights that cell i puts on its neighbours."""
        prepared = new_data.prepare(self, data, None, False, keys)
        return embedding.attention_matrix(self, prepared, pick_device(device))

    def diagnostics(self) -> Diagnostics:
        """Say whether the fit can be trusted, with the numbers behind that verdict."""
        if not self.checks:
            raise InputError("This model did not finish training, so it has no diagnostics. Fit it again.")
        return Diagnostics(**self.checks)

    def save(self, path: PathLike) -> None:
        """Write one file of tensors and JSON. An earlier file at `path` stays whole until the new one is."""
        parts = {
            "modalities": {key: lifecycle.describe(modality) for key, modality in self.modalities.items()},
            "keys": asdict(self.keys),
            "config": replace(self.config, checkpoint=None).as_dict(),
            "compressions": [vars(compression) for compression in self.compressions],
            "identity": vars(self.identity),
            "surroundings": vars(self.surroundings),
            "niche_space": self.niche_space and vars(self.niche_space),
            "history": self.history.to_dict("list"),
            "network": weights_of(self.network),
        }
        write_archive(path, "model", vars(self) | parts)


@plain_torch()
def load(path: PathLike, *, modalities: Mapping[str, Modality] | Modality | None = None) -> Model:
    """Read a model that `Model.save` wrote. No code named by the file is imported or run.

    Parameters
    ----------
    modalities
        Instances, by key, of plugins that are not installed as entry points.
    """
    saved = read_archive(path, "model")
    given = dict.fromkeys(saved["modalities"], modalities) if isinstance(modalities, Modality) else modalities or {}
    weights = saved.pop("network")
    parts = {
        "modalities": {key: lifecycle.restore(each, key, given.get(key)) for key, each in saved["modalities"].items()},
        "keys": Keys(**saved["keys"]),
        "config": Config(**saved["config"]),
        "compressions": [Compression(**compression) for compression in saved["compressions"]],
        "identity": Identity(**saved["identity"]),
        "surroundings": Surroundings(**saved["surroundings"]),
        "niche_space": saved["niche_space"] and NicheSpace(**saved["niche_space"]),
        "history": pd.DataFrame(saved["history"]),
    }
    model = Model(**saved | parts)
    try:
        load_weights(model.network, weights)
    except RuntimeError as error:
        raise InputError(f"{path} does not match its plugins' networks. Install the versions that saved it.") from error
    return model
