"""From a MuData to what the network reads, for `fit` and `transform` alike."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from scipy import sparse

from simvi_mo._utils.arrays import inverse_map
from simvi_mo._utils.matrices import Matrix
from simvi_mo.closed_form.components import Compression, Profiles
from simvi_mo.config import Config
from simvi_mo.data.measurements import Measurements
from simvi_mo.errors import InputError
from simvi_mo.plugin.contract import Modality
from simvi_mo.vae.batches import Targets


@dataclass
class Source:
    """One modality's measurements, and each cell's row in them (-1 for none)."""

    measurements: Measurements
    rows: np.ndarray


@dataclass
class Encoded:
    profiles: Profiles
    #: Per modality: the encoder's input where that is not the components.
    full_inputs: list[Matrix | None]
    #: Per modality, as its plugin gave them; NaN for cells without it.
    covariates: list[np.ndarray]
    #: Per modality, in that modality's own row order.
    representations: list[dict[str, np.ndarray]]

    def of_first(self, n_modalities: int) -> Profiles:
        """View the profiles of the first modalities, which are those that train the model."""
        profiles, width = self.profiles, self.profiles.columns(n_modalities - 1).stop
        observed, covariates = profiles.observed[:, :n_modalities], profiles.covariates[:n_modalities]
        return Profiles(profiles.scores[:, :width], profiles.owner[:width], observed, covariates)

    def inputs(self) -> list[Matrix]:
        scores, columns = self.profiles.scores, self.profiles.columns
        return [scores[:, columns(index)] if full is None else full for index, full in enumerate(self.full_inputs)]


def reads_components(modality: Modality, config: Config) -> bool:
    return config.encode_components and modality.compressible


def encode(
    sources: list[Source | None], compressions: list[Compression], modalities: list[Modality], config: Config
) -> Encoded:
    """Read every cell once, in chunks. A source is None when the data lack that whole modality."""
    n_cells = next(len(source.rows) for source in sources if source)
    owner = np.repeat(np.arange(len(sources)), [len(each.variance) for each in compressions])
    profiles = Profiles(np.zeros((n_cells, len(owner)), np.float32), owner, np.zeros((n_cells, len(sources)), bool), [])
    encoded = Encoded(profiles, [], [], [])
    for index, (source, compression, modality) in enumerate(zip(sources, compressions, modalities, strict=True)):
        covariates = np.full((n_cells, len(compression.covariate_mean)), np.nan, np.float32)
        keep_inputs = not reads_components(modality, config)
        full = sparse.csr_matrix((n_cells, len(compression.loadings)), dtype=np.float32) if keep_inputs else None
        representations: dict[str, np.ndarray] = {}
        if source:
            with source.measurements.named_errors():
                inputs, representations = _read(source, compression, profiles, index, covariates, keep_inputs)
            if keep_inputs:
                full = sparse.vstack([*inputs, sparse.csr_matrix((1, len(compression.loadings)))], "csr", "f")[
                    source.rows
                ]
        profiles.covariates.append(compression.standardise(covariates))
        encoded.full_inputs.append(full)
        encoded.covariates.append(covariates)
        encoded.representations.append(representations)
    return encoded


def _read(
    source: Source, compression: Compression, profiles: Profiles, index: int, covariates: np.ndarray, keep_inputs: bool
) -> tuple[list[sparse.csr_matrix], dict[str, np.ndarray]]:
    measurements, modality = source.measurements, source.measurements.modality
    cell_of_row = inverse_map(source.rows, measurements.n_rows)
    kept, named = [], []
    for rows, chunk in measurements.chunks():
        modality.validate(chunk)
        inputs = modality.encoder_input(chunk)
        use = measurements.is_measured(chunk) & (cell_of_row[rows] >= 0)
        cells = cell_of_row[rows][use]
        scores, nuisance = compression.scores(inputs)[use], modality.covariates(chunk)[use]
        if not (np.isfinite(scores).all() and np.isfinite(nuisance).all()):
            raise InputError(
                "The plugin's encoder input or covariates are not finite. Check the values, or the plugin."
            )
        profiles.scores[cells, profiles.columns(index)] = scores
        profiles.observed[cells, index] = True
        covariates[cells] = nuisance
        named.append(modality.representations(chunk))
        if keep_inputs:
            kept.append(sparse.csr_matrix(inputs))
    return kept, {name: np.concatenate([part[name] for part in named]) for name in named[0]}


def load_targets(source: Source, cells: np.ndarray) -> Targets:
    """Load what the likelihood scores for `cells`, all of which have this modality."""
    measurements, modality = source.measurements, source.measurements.modality
    # In file order and in pieces, so that wide raw data never sit in memory beside their compact targets.
    cells = cells[np.argsort(source.rows[cells])]
    n_pieces = int(len(cells) * measurements.values_per_row / 8e6) + 1
    parts = [modality.target(measurements.read(source.rows[piece])) for piece in np.array_split(cells, n_pieces)]
    row = inverse_map(cells, len(source.rows))
    return Targets(
        {name: stack([part.pop(name) for part in parts]) for name in list(parts[0])}, row, modality.sparse_targets
    )


def stack(parts: list[Matrix]) -> Matrix:
    return np.concatenate(parts) if isinstance(parts[0], np.ndarray) else sparse.vstack(parts, format="csr")
