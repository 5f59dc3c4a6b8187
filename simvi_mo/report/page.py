"""Put the verdict, the findings, the search and the sections in one file."""

from __future__ import annotations

import base64
import hashlib
from collections.abc import Mapping, Sequence
from importlib.resources import files
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import jinja2
import pandas as pd
from matplotlib import pyplot as plt

from simvi_mo._utils.files import PathLike, atomic_write
from simvi_mo.data.access import Data, obs_keys
from simvi_mo.data.spatialdata import takes_spatialdata
from simvi_mo.effects import Effects
from simvi_mo.errors import InputError, require_effects
from simvi_mo.pl.features import require_comparison
from simvi_mo.pl.style import CALLS, DOUBTFUL
from simvi_mo.report.analysis import Analysis
from simvi_mo.report.blocks import Picture, Section, Table
from simvi_mo.report.findings import MainFindings, findings_of
from simvi_mo.report.maps import Maps
from simvi_mo.report.methods import methods
from simvi_mo.report.outcome import features_by_interest, outcome_blocks
from simvi_mo.report.packing import Blobs
from simvi_mo.report.sections import checks, conditions, peaks_and_motifs, tissue
from simvi_mo.report.verdict import judge

if TYPE_CHECKING:
    from simvi_mo.tl import Regulation

#: Bytes of figures, tables and maps. With the rest of the page, that is under the 25 MB that mail servers take.
MAX_SIZE = 23_000_000
#: The share of what the figures leave that long tables may take. Maps get the rest.
_TABLES_SHARE = 0.6
#: Bytes that any table may take, however little room is left.
_SHORT_TABLE = 50_000
_SCRIPTS = ("data.js", "table.js", "maps.js", "search.js")
_Result = TypeVar("_Result")


@takes_spatialdata
def write(
    data: Data,
    effects: Effects | Mapping[str, Effects],
    path: PathLike,
    *,
    control: Effects | Mapping[str, Effects] | None = None,
    comparison: pd.DataFrame | Mapping[str, pd.DataFrame] | None = None,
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
    comparison
        A result of `tl.compare`, or several under the names in `effects`.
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

    Examples
    --------
    >>> smo.report.write(mdata, {"rna": fx}, "report.html", title="Simulated tissue").name
    'report.html'
    """
    if Path(path).suffix.lower() not in (".html", ".htm"):
        raise InputError(f"A report is an HTML file. Give a name such as {Path(path).with_suffix('.html')}.")
    if niche_key is None and "niche" in obs_keys(data):
        niche_key = "niche"
    outcome = getattr(effects, "params", {}).get("outcome")
    named = _by_name(effects, outcome if isinstance(outcome, str) and outcome != "X" else "features")
    first = next(iter(named)) if len(named) == 1 else ""
    controls, comparisons = _by_name(control, first), _by_name(comparison, first)
    for each in (*named.values(), *controls.values()):
        require_effects(each)
    for name, each in named.items():
        if not each.cells.equals(data.obs_names):
            raise InputError(f"The effects on {name} are of other cells than the data. Estimate them on these data.")
    if not controls.keys() | comparisons.keys() <= named.keys():
        raise InputError(f"Give each control and comparison under the name of its effects: one of {list(named)}.")
    for table in comparisons.values():
        require_comparison(table)
    analysis = Analysis(
        data, named, controls, measured, regulation, niche_key, list(notes), fit_key, comparisons=comparisons
    )
    write_analysis(analysis, path, title)
    return Path(path)


def write_analysis(analysis: Analysis, path: PathLike, title: str) -> dict[str, str]:
    """Write the page. Give its main figures as SVG, by name."""
    verdict, findings = judge(analysis), findings_of(analysis)
    parts = _sections(analysis, findings)
    blocks = [block for part in parts for block in part.blocks]
    pictures = [block for block in blocks if isinstance(block, Picture)]
    tables = [block for block in blocks if isinstance(block, Table)]
    room, blobs = MAX_SIZE - sum(len(picture.address) for picture in pictures), Blobs()

    maps = Maps(analysis, blobs)
    contents: dict[str, Any] = {"cells": maps.cells(), "tables": _packed(tables, blobs, _TABLES_SHARE * room)}
    maps.add_features(
        {name: features_by_interest(analysis, name, findings.get(name)) for name in analysis.effects}, room
    )
    mentions = (
        part for own in findings.values() for parts in own.sentences for part in parts if not isinstance(part, str)
    )
    contents |= {
        "outcomes": maps.outcomes(),
        "doubtful": [CALLS[call].words for call in DOUBTFUL],
        "opening": next((mention._asdict() for mention in mentions), None),
    }

    script, n_sections = "\n".join(map(_asset, _SCRIPTS)), analysis.n_sections
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, undefined=jinja2.StrictUndefined)
    page = environment.from_string(_asset("page.html")).render(
        title=title,
        subtitle=f"{analysis.n_cells:,} {analysis.noun} in {n_sections:,} section{'s' * (n_sections > 1)}",
        verdict=verdict,
        findings=findings,
        coverage=list(maps.coverage()),
        sections=parts,
        table_numbers={table: number for number, table in enumerate(tables)},
        contents=contents,
        blobs=blobs.numbers,
        style=_asset("page.css"),
        script=script,
        script_hash=f"sha256-{base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()}",
    )
    with atomic_write(path) as partial:
        partial.write_text(page, "utf-8", errors="replace")
    return {picture.name: picture.svg for picture in pictures if picture.name}


def _sections(analysis: Analysis, findings: Mapping[str, MainFindings]) -> list[Section]:
    with plt.ioff(), plt.style.context("default"):
        parts = [
            Section(f"Effects: {name}", list(outcome_blocks(analysis, name, findings.get(name))))
            for name in analysis.tables
        ]
        if analysis.comparisons:
            parts.append(Section("Conditions", list(conditions(analysis))))
        parts.append(Section("Tissue", list(tissue(analysis))))
        if analysis.regulation is not None:
            parts.append(Section("Peaks and motifs", list(peaks_and_motifs(analysis, analysis.regulation))))
        return [*parts, Section("Checks", list(checks(analysis))), Section("Methods", list(methods(analysis)))]


def _packed(tables: Sequence[Table], blobs: Blobs, room: float) -> list[dict[str, Any]]:
    """Pack those that must be whole and then the short ones, so that the long ones share what is left."""
    packed, waiting = {}, sorted(tables, key=lambda table: (not table.lists_features, len(table.frame)))
    for at, table in enumerate(waiting):
        packed[table] = table.pack(blobs, max((room - blobs.size) / (len(waiting) - at), _SHORT_TABLE))
    return [packed[table] for table in tables]


def _asset(name: str) -> str:
    return (files(__package__) / "assets" / name).read_text("utf-8")


def _by_name(given: _Result | Mapping[str, _Result] | None, name: str) -> dict[str, _Result]:
    if isinstance(given, Mapping):
        return {str(key): each for key, each in given.items()}
    return {} if given is None else {name: given}
