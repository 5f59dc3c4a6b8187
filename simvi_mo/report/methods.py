"""How the results were made: a paragraph to adapt, the settings and the versions."""

import platform
from collections.abc import Iterator
from importlib.metadata import PackageNotFoundError, version

import pandas as pd

from simvi_mo.plugin.lifecycle import PluginDescription
from simvi_mo.report.analysis import Analysis
from simvi_mo.report.blocks import Block, Table

_PACKAGES = ["simvi-mo", "torch", "numpy", "scipy", "pandas", "scikit-learn", "anndata", "mudata", "pyjaspar"]


def methods(analysis: Analysis) -> Iterator[Block]:
    yield _paragraph(analysis)
    plugins = analysis.fit.record.modalities
    steps = {"fit": analysis.fit.record.settings.by_name()}
    steps |= {
        f"modality {key}".strip(): {"plugin": _plugin_name(each)} | each["options"] for key, each in plugins.items()
    }
    steps |= {f"effects on {name}": effects.params for name, effects in analysis.effects.items()}
    rows = [(step, name, str(value)) for step, settings in steps.items() for name, value in settings.items()]
    yield Table.of(pd.DataFrame(rows, columns=["step", "setting", "value"]), "Settings.")
    packages = dict.fromkeys([*_PACKAGES, *(each["package"] for each in plugins.values() if each["package"])])
    versions = [("Python", platform.python_version()), *((name, _version_of(name)) for name in packages)]
    yield Table.of(pd.DataFrame(versions, columns=["software", "version"]), "Versions that wrote this report.")


def _paragraph(analysis: Analysis) -> str:
    settings = analysis.fit.record.settings
    keys, config = settings.keys, settings.config
    modalities = ", ".join(key or _plugin_name(each) for key, each in analysis.fit.record.modalities.items())
    graphs = {
        "knn": f"its {config.n_neighbors} nearest neighbours",
        "radius": f"the cells within {config.radius} coordinate units",
        "delaunay": "its Delaunay neighbours",
    }
    neighbours = "its neighbours in a graph that we supplied" if keys.graph_key else graphs[config.graph]
    sentences = [
        f"We analysed {analysis.n_cells:,} cells ({modalities}) with simvi_mo {settings.version} ({settings.preset} "
        f"preset, seed {settings.seed}), which builds on SIMVI (Dong et al., Nature Communications 16, 2990, 2025).",
        f"Each cell was linked to {neighbours}"
        + (f" within each of {count} sections." if (count := analysis.n_sections) > 1 else "."),
        "Identity groups, batch and depth corrections, and the directions of the surroundings that predict a cell were "
        "fitted by clustering and linear models on principal components.",
        f"A variational autoencoder then separated a {config.n_intrinsic}-dimensional intrinsic state from a "
        f"{config.n_spatial}-dimensional spatial state"
        + (", conditioned on batch" if analysis.overall or analysis.batches.nunique() > 1 else "")
        + (f", guided by the labels in '{keys.labels_key}'." if keys.labels_key else "."),
    ]
    if analysis.niche_key is not None:
        sentences.append(
            "Niches were clustered from the axes of the cells' profiles and intrinsic states that neighbours share, "
            "pooled over each cell's neighbourhood."
        )
    exposures = [effects.params.get("exposure") for effects in analysis.effects.values()]
    if names := dict.fromkeys(name for own in exposures for name in own or []):
        sentences.append(
            f"Each feature was regressed on {', '.join(names)} in each cell type, beside a smooth random field and "
            "after removing covariates and modelled spill-over. It was called responsive at a weighted "
            "Benjamini–Hochberg q-value below 0.05, unless separate subtypes explained the effect."
        )
    if not all(exposures):
        sentences.append(
            "Spatial effects, the change in a feature relative to a cell of the same type in its average surroundings, "
            "were estimated by double machine learning, after removing modelled spill-over from neighbouring cells. "
            "Each feature was tested in each cell type by variance-component score tests on neighbours' types, smooth "
            "fields and learned directions, joined by the Cauchy combination. It was called responsive at a weighted "
            "Benjamini–Hochberg q-value below 0.05, unless separate subtypes explained the effect. A neighbour type "
            "was named as its driver if its share had an effect beside a smooth random field."
        )
    if modes := {effects.params["mode"] for effects in analysis.effects.values()}:
        sentences.append(
            "Effects and p-values came from linear models of the measured values. The autoencoder's intrinsic state "
            "served to tell subtypes apart and to let slopes vary between cells"
            + ("." if modes == {"shrunk"} else "; in the paper's modes, effects were estimated on both of its states.")
        )
    if overall := analysis.overall:
        sentences.append(
            f"The model was fitted to {overall.n_fitted:,} cells in patches from all samples. Effects were found in "
            f"{overall.n_bundles} bundles of sections, whose p-values were joined by Lancaster's method and whose "
            "drivers' effects by a fixed-effect meta-analysis."
        )
    if analysis.controls:
        sentences.append("As a control, the model was refitted with the cells' positions shuffled.")
    if (found := analysis.regulation) is not None:
        compared = (
            f"Peaks were tested for a response to {found.states.name}."
            if "effect" in found.peaks
            else f"The peaks of each of {found.states.nunique()} groups of cells were compared with those of the rest "
            "at equal depth."
        )
        sentences.append(
            f"{compared} The more open ones were tested for {len(found.matches.matrices):,} "
            "motifs, scanned on both strands, against peaks of like GC content and accessibility."
        )
    return " ".join(sentences)


def _plugin_name(description: PluginDescription) -> str:
    return description["name"] or description["class"]


def _version_of(package: str) -> str:
    try:
        return version(package)
    except PackageNotFoundError:
        return "not installed"
