"""How the results were made: a paragraph to adapt, the settings and the versions."""

import platform
from collections.abc import Iterator
from importlib.metadata import PackageNotFoundError, version

import pandas as pd

from simvi_mo.report.blocks import Block, Table
from simvi_mo.report.study import Study

_PACKAGES = ["simvi-mo", "torch", "numpy", "scipy", "pandas", "scikit-learn", "anndata", "mudata", "pyjaspar"]


def methods(study: Study) -> Iterator[Block]:
    yield _paragraph(study)
    plugins = study.fit.record["modalities"]
    steps = {"fit": study.fit.params}
    steps |= {
        f"modality {key}".strip(): {"plugin": _plugin_name(each)} | each["options"] for key, each in plugins.items()
    }
    steps |= {f"effects on {name}": effects.params for name, effects in study.effects.items()}
    rows = [(step, name, str(value)) for step, settings in steps.items() for name, value in settings.items()]
    yield Table.of(pd.DataFrame(rows, columns=["step", "setting", "value"]), "Settings.")
    packages = dict.fromkeys([*_PACKAGES, *(each["package"] for each in plugins.values() if each["package"])])
    versions = [("Python", platform.python_version()), *((name, _version_of(name)) for name in packages)]
    yield Table.of(pd.DataFrame(versions, columns=["software", "version"]), "Versions that wrote this report.")


def _paragraph(study: Study) -> str:
    params, cells = study.fit.params, study.fit.cells
    modalities = ", ".join(key or _plugin_name(each) for key, each in study.fit.record["modalities"].items())
    graphs = {
        "knn": f"its {params['n_neighbors']} nearest neighbours",
        "radius": f"the cells within {params['radius']} coordinate units",
        "delaunay": "its Delaunay neighbours",
    }
    neighbours = "its neighbours in a graph that we supplied" if params["graph_key"] else graphs[params["graph"]]
    sentences = [
        f"We analysed {len(cells):,} cells ({modalities}) with simvi_mo {params['version']} ({params['preset']} "
        f"preset, seed {params['seed']}), which builds on SIMVI (Dong et al., Nature Communications 16, 2990, 2025).",
        f"Each cell was linked to {neighbours}"
        + (f" within each of {count} sections." if (count := cells["library"].nunique()) > 1 else "."),
        f"A variational autoencoder separated a {params['n_intrinsic']}-dimensional intrinsic state from a "
        f"{params['n_spatial']}-dimensional spatial state"
        + (f", conditioned on {count} batches" if (count := cells["batch"].nunique()) > 1 else "")
        + (f", guided by the labels in '{params['labels_key']}'." if params["labels_key"] else "."),
    ]
    if study.niche_key is not None:
        sentences.append("Niches were clustered from embeddings pooled over each cell's neighbourhood.")
    if study.effects:
        sentences.append(
            "Spatial effects, the change in a feature relative to a cell of the same intrinsic state in its average "
            "surroundings, were estimated by double machine learning, with tests that allow for spatial dependence. "
            "Features were called responsive at a Benjamini–Hochberg q-value below 0.05, unless the effect could be "
            "explained by spill-over from neighbouring cells or could not be told from cell identity."
        )
    if study.controls:
        sentences.append("As a control, the model was refitted with the cells' positions shuffled.")
    if study.regulation is not None:
        sentences.append(
            f"The peaks of each of {study.regulation.states.nunique()} groups of cells were compared with those of the "
            f"rest at equal depth. The more open ones were tested for {len(study.regulation.matches.matrices):,} "
            "motifs, scanned on both strands, against peaks of like GC content and accessibility."
        )
    return " ".join(sentences)


def _plugin_name(description: dict) -> str:
    return description["name"] or description["class"]


def _version_of(package: str) -> str:
    try:
        return version(package)
    except PackageNotFoundError:
        return "not installed"
