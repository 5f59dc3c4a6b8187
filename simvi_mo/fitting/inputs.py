"""One pass over every cell of every modality, for `fit` and `transform` alike."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, replace

import numpy as np
from anndata import AnnData
from scipy import sparse

from simvi_mo._utils.arrays import inverse_map
from simvi_mo._utils.matrices import Matrix
from simvi_mo.closed_form.components import ComponentScores, Compression
from simvi_mo.closed_form.identity import Identity
from simvi_mo.config import Config
from simvi_mo.fitting.sources import Preprocessing, Source, reads_components, require_finite
from simvi_mo.plugin import Modality


@dataclass(frozen=True, eq=False)
class PluginOutput:
    """What one plugin gave for the cells of the data."""

    modality: Modality
    observed: np.ndarray
    #: NaN for cells without this modality.
    covariates: np.ndarray
    #: One feature of each cell and its value, as `Measurements.witnesses` gives them.
    witnesses: np.ndarray
    #: The encoder's input, where that is not the components.
    full_input: sparse.csr_matrix | None
    #: In the modality's own row order.
    representations: dict[str, np.ndarray]


@dataclass(frozen=True, eq=False)
class Inputs:
    """All that the later stages need of the measurements, but for the likelihood's targets."""

    #: Of the modalities that train the model.
    components: ComponentScores
    full_inputs: list[sparse.csr_matrix | None]
    #: Of the modalities that the data hold, by their keys there.
    outputs: dict[str, PluginOutput]
    set_aside: dict[str, int]

    def corrected(self, identity: Identity, batch: np.ndarray, offsets: np.ndarray) -> Inputs:
        """Give these inputs with batch and depth removed from the components."""
        return replace(self, components=identity.remove_batch_and_depth(self.components, batch, offsets))

    def for_encoders(self) -> list[Matrix]:
        scores, columns = self.components.scores, self.components.columns
        return [scores[:, columns(index)] if full is None else full for index, full in enumerate(self.full_inputs)]


def read_inputs(sources: dict[str, Source], preprocessing: Preprocessing, config: Config) -> Inputs:
    """Apply the preprocessing to all cells. `sources` may lack whole modalities."""
    n_cells, n_trained = len(next(iter(sources.values())).rows), preprocessing.n_trained
    variances = [compression.variance for compression in preprocessing.compressions]
    owner = np.repeat(np.arange(len(variances)), [len(each) for each in variances])
    scores = np.zeros((n_cells, len(owner)), np.float32)
    blocks = np.split(scores, np.flatnonzero(np.diff(owner)) + 1, axis=1)
    outputs = {}
    for index, (key, modality) in enumerate(preprocessing.modalities.items()):
        keep_input = index < n_trained and not reads_components(modality, config)
        if key in sources:
            with sources[key].measurements.named_errors():
                outputs[key] = _read(sources[key], preprocessing.compressions[index], keep_input, blocks[index])
        else:
            outputs[key] = _absent(modality, n_cells, preprocessing.compressions[index], keep_input)

    trained, width = list(outputs.values())[:n_trained], np.count_nonzero(owner < n_trained)
    components = ComponentScores(
        scores=scores[:, :width],
        owner=owner[:width],
        variance=np.concatenate(variances[:n_trained]),
        observed=np.column_stack([output.observed for output in trained]),
        covariates=[c.standardise(o.covariates) for c, o in zip(preprocessing.compressions, trained, strict=False)],
    )
    present = {source.data_key: outputs[key] for key, source in sources.items()}
    set_aside = sum((Counter(source.set_aside) for source in sources.values()), Counter[str]())
    set_aside.update({f"cells empty or absent in {key or 'X'}": int((~o.observed).sum()) for key, o in present.items()})
    return Inputs(components, [output.full_input for output in trained], present, dict(set_aside))


def _read(source: Source, compression: Compression, keep_input: bool, scores_out: np.ndarray) -> PluginOutput:
    """Read one modality in chunks. Its scores go straight into `scores_out`, which saves a copy of them."""
    measurements, modality = source.measurements, source.measurements.modality
    output = _absent(modality, len(source.rows), compression, keep_input)
    cell_of_row = inverse_map(source.rows, measurements.n_rows)

    def read_chunk(rows: slice, chunk: AnnData) -> tuple[dict[str, np.ndarray], sparse.csr_matrix | None]:
        modality.validate(chunk)
        inputs = modality.encoder_input(chunk)
        use = measurements.is_measured(chunk) & (cell_of_row[rows] >= 0)
        cells = cell_of_row[rows][use]
        scores, covariates = compression.scores(inputs)[use], modality.covariates(chunk)[use]
        require_finite(scores, covariates)
        scores_out[cells], output.covariates[cells], output.observed[cells] = scores, covariates, True
        output.witnesses[cells] = measurements.witnesses(chunk)[use]
        return modality.representations(chunk), sparse.csr_matrix(inputs) if keep_input else None

    named, kept = zip(*measurements.map(read_chunk), strict=True)
    # An empty last row, for the cells without this modality.
    empty = sparse.csr_matrix((1, len(compression.loadings)))
    full = sparse.vstack([*kept, empty], "csr", "f")[source.rows] if keep_input else None
    representations = {name: np.concatenate([part[name] for part in named]) for name in named[0]}
    return replace(output, full_input=full, representations=representations)


def _absent(modality: Modality, n_cells: int, compression: Compression, keep_input: bool) -> PluginOutput:
    covariates = np.full((n_cells, len(compression.covariate_mean)), np.nan, np.float32)
    full = sparse.csr_matrix((n_cells, len(compression.loadings)), dtype=np.float32) if keep_input else None
    return PluginOutput(modality, np.zeros(n_cells, bool), covariates, np.full((n_cells, 2), -1, np.float32), full, {})
