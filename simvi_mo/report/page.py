"""Put the verdict and the sections in one file."""

from __future__ import annotations

import base64
import hashlib
from collections.abc import Mapping, Sequence
from importlib.resources import files
from pathlib import Path
from typing import TYPE_CHECKING

import jinja2
import pandas as pd
from matplotlib import pyplot as plt

from simvi_mo._utils.files import PathLike, atomic_write
from simvi_mo.data.access import Data, obs_keys
from simvi_mo.data.spatialdata import takes_spatialdata
from simvi_mo.effects import Effects
from simvi_mo.errors import InputError, require_effects
from simvi_mo.report.analysis import Analysis
from simvi_mo.report.blocks import Section
from simvi_mo.report.methods import methods
from simvi_mo.report.sections import features, fit, niches, peaks_and_motifs
from simvi_mo.report.verdict import judge

if TYPE_CHECKING:
    from simvi_mo.tl import Regulation


@takes_spatialdata
def write(
    data: Data,
    effects: Effects | Mapping[str, Effects],
    path: PathLike,
    *,
    control: Effects | Mapping[str, Effects] | None = None,
    regulation: Regulation | None = None,
    measured: pd.DataFrame | None = None,
    niche_key: str | None = None,
    title: str = "Spatial effects",
    notes: Sequence[str] = (),
    fit_key: str | None = None,
) -> Path:
    """Write one HTML file that needs no network. An earlier file at `path` stays whole until the new one is.

    Parameters
    ----------
    data
        A fitted MuData or AnnData. It is not changed.
    effects
        A result of `spatial_effects`, or several by name, as in ``{"rna": ..., "protein": ...}``.
    path
        The file to write, ending in ``.html``.
    control
        A result of `tl.shuffled_control`, or several under the names in `effects`.
    regulation
        A result of `tl.regulatory_workflow`.
    measured
        The outcome, if it was a table, to draw beside its effects.
    niche_key
        The obs column of niches. By default ``"niche"``, if there is one.
    title, notes
        The heading, and sentences to add to the verdict.
    fit_key
        The `key_added` of the fit.

    Returns
    -------
    The path of the file.
    """
    if Path(path).suffix.lower() not in (".html", ".htm"):
        raise InputError(f"A report is an HTML file. Give a name such as {Path(path).with_suffix('.html')}.")
    if niche_key is None and "niche" in obs_keys(data):
        niche_key = "niche"
    named = _by_name(effects, "features")
    for name, each in named.items():
        if not each.cells.equals(data.obs_names):
            raise InputError(f"The effects on {name} are of other cells than the data. Estimate them on these data.")
    controls = {} if control is None else _by_name(control, next(iter(named), "") if len(named) == 1 else "")
    if not controls.keys() <= named.keys():
        raise InputError(f"Give each control under the name of its effects: one of {list(named)}.")
    write_analysis(Analysis(data, named, controls, measured, regulation, niche_key, list(notes), fit_key), path, title)
    return Path(path)


def write_analysis(analysis: Analysis, path: PathLike, title: str) -> None:
    verdict = judge(analysis)
    with plt.ioff(), plt.style.context("default"):
        parts = [Section("Tissue", list(niches(analysis)))]
        parts += [Section(f"Effects: {name}", list(features(analysis, name))) for name in analysis.effects]
        if analysis.regulation is not None:
            parts.append(Section("Peaks and motifs", list(peaks_and_motifs(analysis, analysis.regulation))))
        parts += [Section("The fit", list(fit(analysis))), Section("Methods", list(methods(analysis)))]
    template, script = (files(__package__).joinpath(name).read_text("utf-8") for name in ("page.html", "sort.js"))
    n_sections = analysis.n_sections
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, undefined=jinja2.StrictUndefined)
    page = environment.from_string(template).render(
        title=title,
        subtitle=f"{analysis.n_cells:,} cells in {n_sections:,} section{'s' * (n_sections > 1)}",
        verdict=verdict,
        sections=parts,
        script=script,
        script_hash=f"sha256-{base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()}",
    )
    with atomic_write(path) as partial:
        partial.write_text(page, "utf-8", errors="replace")


def _by_name(effects: Effects | Mapping[str, Effects], name: str) -> dict[str, Effects]:
    named = dict(effects) if isinstance(effects, Mapping) else {name: effects}
    for each in named.values():
        require_effects(each)
    return named
