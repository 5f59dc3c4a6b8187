"""How the results were made: a paragraph to adapt, the settings and the versions."""

import platform
from collections.abc import Iterable, Iterator
from importlib.metadata import PackageNotFoundError, version

import pandas as pd

from simvi_mo.data import ownership
from simvi_mo.pl.features import condition_names
from simvi_mo.plugin.lifecycle import PluginDescription
from simvi_mo.report.analysis import Analysis
from simvi_mo.report.blocks import Block, Table

_PACKAGES = ["simvi-mo", "torch", "numpy", "scipy", "pandas", "scikit-learn", "anndata", "mudata", "pyjaspar"]


def methods(analysis: Analysis) -> Iterator[Block]:
    yield paragraph(analysis)
    plugins = analysis.fit.record.modalities
    steps = {"fit": analysis.fit.record.settings.by_name()}
    steps |= {
        f"modality {key}".strip(): {"plugin": _plugin_name(each)} | each["options"] for key, each in plugins.items()
    }
    steps |= {f"effects on {name}": effects.params for name, effects in analysis.effects.items()}
    rows = [(step, name, str(value)) for step, settings in steps.items() for name, value in settings.items()]
    yield Table(pd.DataFrame(rows, columns=["step", "setting", "value"]), "Settings.", filters=["step"])
    packages = dict.fromkeys([*_PACKAGES, *(each["package"] for each in plugins.values() if each["package"])])
    versions = [("Python", platform.python_version()), *((name, _version_of(name)) for name in packages)]
    yield Table(pd.DataFrame(versions, columns=["software", "version"]), "Versions that wrote this report.")


def paragraph(analysis: Analysis) -> str:
    return " ".join(sentence for step in (_fit, _niches, _effects, _further_steps) for sentence in step(analysis))


def _fit(analysis: Analysis) -> Iterator[str]:
    record, noun = analysis.fit.record, analysis.noun
    settings, keys, config = record.settings, record.settings.keys, record.settings.config
    modalities = [
        f"{key or _plugin_name(each)}, {len(each['features']):,} features" for key, each in record.modalities.items()
    ]
    yield (
        f"We analysed {analysis.n_cells:,} {noun} ({'; '.join(modalities)}) with simvi_mo {settings.version} "
        f"({settings.preset} preset, seed {settings.seed}), which builds on SIMVI (Dong et al., Nature Communications "
        "16, 2990, 2025)."
    )
    if analysis.applied_model:
        yield f"The model ({analysis.applied_model}) had been fitted to other data, as follows."
    if analysis.overall:
        yield f"The model was fitted to {analysis.overall.n_fitted:,} {noun} in patches from all samples."
    graphs = {
        "knn": f"its {config.n_neighbors} nearest neighbours",
        "radius": f"the {noun} within {config.radius} coordinate units",
        "delaunay": "its Delaunay neighbours",
    }
    neighbours = "its neighbours in a graph that we supplied" if keys.graph_key else graphs[config.graph]
    within = f" within each of {analysis.n_sections} sections" * (analysis.n_sections > 1)
    yield f"Each {noun[:-1]} was linked to {neighbours}{within}."
    batch = _has_batches(analysis)
    nuisances = _listed([*_technical(analysis), *["batch"] * batch])
    corrected = f"corrected for {nuisances} and " * bool(nuisances)
    yield (
        f"In a closed-form stage, up to {config.n_components} principal components of each modality were {corrected}"
        f"clustered into identity groups (Leiden, resolution {config.group_resolution:g}). Canonical correlation with "
        f"each {noun[:-1]}'s neighbours then gave {analysis.diagnostics.n_directions} directions along which "
        "surroundings predict it."
    )
    yield (
        f"A variational autoencoder, trained for {analysis.n_steps:,} steps{' and conditioned on batch' * batch}, "
        f"separated a {config.n_intrinsic}-dimensional intrinsic state from a {config.n_spatial}-dimensional spatial "
        f"state{f', guided by the labels in {keys.labels_key!r}' * bool(keys.labels_key)}."
    )


def _niches(analysis: Analysis) -> Iterator[str]:
    if analysis.niche_key is None or analysis.niches is None:
        return
    data, key, count = analysis.data, analysis.niche_key, len(analysis.niches)
    if key not in data.obs or not ownership.is_free(data, "obs", key):
        yield f"The {count} niches are those of the column {key!r}."
        return
    pooled = (
        f"about {analysis.niche_scale:.0f} neighbouring {analysis.noun}"
        if analysis.niche_scale
        else "each neighbourhood"
    )
    yield (
        f"The tissue was cut into {count} niches by a Gaussian mixture, on the axes of the profiles and intrinsic "
        f"states that neighbours share, pooled over {pooled}."
    )


def _effects(analysis: Analysis) -> Iterator[str]:
    """Outcomes that were analysed alike share their sentences."""
    alike: dict[str, list[str]] = {}
    for name in analysis.effects:
        alike.setdefault(" ".join(_effects_on(analysis, name)), []).append(f"{name} ({analysis.unit(name)})")
    for sentences, names in alike.items():
        yield f"Spatial effects on {_listed(names)} {sentences}"
    if spilt := [name for name, rows in analysis.by_type.items() if (rows["spill_share"] > 0).any()]:
        yield f"For {_listed(spilt)}, spill-over from neighbouring cells was modelled and removed before the tests."


def _effects_on(analysis: Analysis, name: str) -> Iterator[str]:
    params, n_types = analysis.params(name), analysis.by_type[name]["cell_type"].nunique()
    key = params.get("by") or analysis.fit.keys.labels_key
    types = f"the {n_types} types in {key!r}" if key else f"{n_types} sets of similar identity groups"
    strata = ["section"] * (analysis.n_sections > 1) + ["batch"] * _has_batches(analysis)
    adjusted = _listed([*strata, *_technical(analysis), *map(repr, params.get("covariates") or [])])
    learner = f"the learner {params['learner']}" if params.get("learner") else "linear models"
    yield (
        f"were estimated from the measured values within each of {types}, by double machine learning with cross-fitted "
        f"{learner}{f', adjusting for {adjusted}' * bool(adjusted)}."
    )
    if exposures := params.get("exposure"):
        yield f"Each feature was regressed on {_listed(exposures)}, beside a smooth random field."
    else:
        yield (
            "Each feature was tested by variance-component score tests on neighbours' types, smooth fields and the "
            "closed-form directions, joined by the Cauchy combination. A neighbour type was named as its driver if its "
            "share had an effect beside a smooth random field."
        )
    yield "A response was called at a weighted Benjamini–Hochberg q-value below 0.05, unless subtypes explained it."
    if params["mode"] == "shrunk":
        uses = [*["join groups into types"] * (not key), "tell subtypes apart", "let slopes vary"]
        yield f"The autoencoder's intrinsic state served only to {_listed(uses)}."
    else:
        yield f"The sizes of effects came from SIMVI's {params['mode']} regression on archetypes of the spatial state."


def _further_steps(analysis: Analysis) -> Iterator[str]:
    if analysis.overall:
        yield (
            f"Effects were found in {analysis.overall.n_bundles} bundles of sections, whose p-values were joined by "
            "Lancaster's method and whose drivers' effects by a fixed-effect meta-analysis."
        )
    for table in list(analysis.comparisons.values())[:1]:
        test = {True: "paired t-tests", False: "Welch's t-tests", None: "t-tests"}[table.attrs.get("paired")]
        names = _listed(condition_names(table))
        yield f"Drivers' effects were compared between {names} by {test} on each patient's estimates."
    if analysis.controls:
        yield "As a control, the model was refitted and the tests repeated with positions shuffled."
    if (found := analysis.regulation) is not None:
        yield (
            f"Peaks were tested for a response to {found.states.name}."
            if "effect" in found.peaks
            else f"The peaks of each of {found.states.nunique()} groups were compared with the rest at equal depth."
        )
        yield (
            f"The more open ones were tested for {len(found.matches.matrices):,} motifs, scanned on both strands, "
            "against peaks of like GC content and accessibility."
        )


def _has_batches(analysis: Analysis) -> bool:
    return bool(analysis.overall) or analysis.batches.nunique() > 1


def _technical(analysis: Analysis) -> list[str]:
    return ["depth"] * any(values.size for values in analysis.fit.covariates.values())


def _listed(words: Iterable[object]) -> str:
    *most, last = [str(word) for word in words] or [""]
    return f"{', '.join(most)} and {last}" if most else last


def _plugin_name(description: PluginDescription) -> str:
    return description["name"] or description["class"]


def _version_of(package: str) -> str:
    try:
        return version(package)
    except PackageNotFoundError:
        return "not installed"
