"""Choose and check the modalities of a fit, and learn their preprocessing."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

import numpy as np

from simvi_mo.closed_form.components import Compression
from simvi_mo.config import Config
from simvi_mo.data import access
from simvi_mo.data.features import known_modalities
from simvi_mo.data.limits import require_feasible
from simvi_mo.data.measurements import Measurements
from simvi_mo.data.modalities import ModalityChoice, as_mapping, ask_which_plugin, choose_modalities, trained_keys
from simvi_mo.data.record import Settings
from simvi_mo.errors import InputError
from simvi_mo.plugin import Modality
from simvi_mo.plugin.counts import doubt_about_counts


@dataclass(frozen=True, eq=False)
class Source:
    """One modality of the data."""

    measurements: Measurements
    #: Each cell's row in the measurements, or -1.
    rows: np.ndarray
    #: Its key in the data, which for an AnnData is empty, whatever the model calls it.
    data_key: str
    #: Counts of its features that need special treatment, by reason.
    set_aside: dict[str, int] = field(default_factory=dict)


@dataclass(repr=False, eq=False)
class Preprocessing:
    """The fitted plugins by key, with their principal components. The first `n_trained` train the model."""

    modalities: dict[str, Modality]
    n_trained: int
    compressions: list[Compression]


def reads_components(modality: Modality, config: Config) -> bool:
    return config.encode_components and modality.compressible


def choose_sources(data: access.Data, choice: ModalityChoice, settings: Settings) -> tuple[dict[str, Source], int]:
    """Pair each chosen modality with an unfitted plugin, and refuse what cannot be fitted.

    Also give how many of them train the model. Those come first; the rest only serve as outcomes.
    """
    chosen = choose_modalities(data, choice, settings.preset)
    trained = trained_keys(chosen, choice, settings.preset)
    sources = {}
    for key in dict.fromkeys([*trained, *chosen]):
        measurements = Measurements(key, access.pick_modality(data, key), chosen[key], chosen)
        sources[key] = Source(measurements, access.rows_in(data, key), access.own_key(data, key))
    _require_shared_cells(sources)
    read = [source.measurements for source in sources.values()]
    require_feasible(data.n_obs, [(m, reads_components(m.modality, settings.config)) for m in read], settings.config)
    for measurements in read:
        with measurements.named_errors():
            measurements.modality.validate(first := measurements.head())
        assumed = as_mapping(data, choice) == {"": None} and not any(known_modalities(measurements.var))
        if assumed and (doubt := doubt_about_counts(measurements.main(first)[:2000])):
            raise ask_which_plugin(f"the values {doubt}", protein="antibodies or stains", continuous="other values")
    return sources, len(trained)


def learn_preprocessing(
    sources: dict[str, Source], n_trained: int, settings: Settings
) -> tuple[dict[str, Source], Preprocessing]:
    """Fit each plugin and its components on a sample of cells. Also give the sources as the fitted plugins see them."""
    fitted, compressions = {}, []
    for key, source in sources.items():
        with source.measurements.named_errors():
            fitted[key], compression = _learn_one(source, settings)
        compressions.append(compression)
    modalities = {key: source.measurements.modality for key, source in fitted.items()}
    return fitted, Preprocessing(modalities, n_trained, compressions)


def require_finite(*plugin_outputs: np.ndarray) -> None:
    if not all(np.isfinite(values).all() for values in plugin_outputs):
        raise InputError("The plugin's encoder input or covariates are not finite. Check the values, or the plugin.")


def _learn_one(source: Source, settings: Settings) -> tuple[Source, Compression]:
    measurements, sample = source.measurements.fitted(source.rows[source.rows >= 0], settings.seed)
    modality = measurements.modality
    inputs, covariates = modality.encoder_input(sample), modality.covariates(sample)
    require_finite(inputs.sum(), covariates)
    n_unseen = sample.n_vars - np.count_nonzero(modality.matrix(sample).getnnz(0))
    where, n_controls = measurements.key or "X", len(measurements.var) - len(measurements.present)
    set_aside = {f"all-zero features in {where}": n_unseen, f"control features in {where}": n_controls}
    set_aside[f"features in {where} that some samples lack, which are tested but do not train"] = len(
        measurements.partial
    )
    compression = Compression.fit(inputs, covariates, settings.config.n_components, settings.seed)
    return replace(source, measurements=measurements, set_aside=set_aside), compression


def _require_shared_cells(sources: dict[str, Source]) -> None:
    present = np.column_stack([source.rows >= 0 for source in sources.values()])
    for (key, source), own in zip(sources.items(), present.T, strict=True):
        if len(sources) > 1 and present[own].sum(1).max(initial=0) < 2:
            raise InputError(
                f"Modality {key!r} has no barcode in common with the others: its own are like "
                f"{list(source.measurements.adata.obs_names[:2])}. Use the same prefixes and suffixes in all, then "
                f"rebuild the MuData, or leave this one out (--skip {key})."
            )
