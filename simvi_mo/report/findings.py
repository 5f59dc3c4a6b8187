"""The main responses, in words."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from simvi_mo.effects.calls import Q_THRESHOLD
from simvi_mo.effects.drivers import UNEXPLAINED
from simvi_mo.pl.style import minus_log10
from simvi_mo.report.analysis import Analysis

#: Findings in all: about a screen's worth. Each outcome has at least `_MIN_FINDINGS`.
_N_FINDINGS, _MIN_FINDINGS = 8, 3
_N_NAMED = 4
_VERBS = {"up": "rise", "down": "fall", "peak": "peak", "dip": "dip"}


class Mention(NamedTuple):
    """A feature's name, which opens its view."""

    name: str
    outcome: str
    type: str


@dataclass
class MainFindings:
    caption: str
    sentences: list[list[str | Mention]]
    #: For each sentence, the row of `Analysis.by_type` that it leads with.
    leads: pd.DataFrame

    @classmethod
    def of(cls, analysis: Analysis, name: str) -> MainFindings:
        """Give a sentence to each pair of a type and a driver with most evidence, and last to the unexplained."""
        responses = analysis.by_type[name].query("call == 'response'")
        count = max(_N_FINDINGS // len(analysis.tables), _MIN_FINDINGS)
        unexplained = responses["driver"] == UNEXPLAINED
        # A driver is named within its own row. A headline must also hold among all that were tested.
        clear = responses["driver_qval"] < Q_THRESHOLD
        others = _clearest_pairs(responses[unexplained], "qval")
        named = _clearest_pairs(responses[clear if clear.any() or others else ~unexplained], "driver_qval")
        others = others[: max(count // 3, count - len(named))]
        chosen = named[: count - len(others)] + others
        caption = f"The clearest of {len(responses):,} responses by cell type."
        if named:
            caption += f" Sizes are in {analysis.unit(name)}, with 95% intervals."
        return cls(
            caption,
            [_sentence(name, rows, analysis.markers) for rows in chosen],
            responses.loc[[rows.index[0] for rows in chosen]],
        )

    @property
    def lines(self) -> list[str]:
        return ["".join(part if isinstance(part, str) else part.name for part in parts) for parts in self.sentences]


def findings_of(analysis: Analysis) -> dict[str, MainFindings]:
    """Give those of each outcome that has any."""
    found = {name: MainFindings.of(analysis, name) for name in analysis.tables}
    return {name: own for name, own in found.items() if own.sentences}


def _clearest_pairs(responses: pd.DataFrame, qval: str) -> list[pd.DataFrame]:
    """Give each pair's rows, clearest first. A type's further pairs count less, or the largest type would take all."""
    responses = responses.assign(evidence=minus_log10(responses[qval])).sort_values(
        "evidence", ascending=False, kind="stable"
    )
    pairs = responses.groupby(["cell_type", "driver"])
    evidence = pairs["evidence"].sum()
    rank = evidence.groupby("cell_type").rank(method="first", ascending=False)
    return [pairs.get_group(pair) for pair in (evidence / rank**2).nlargest(_N_FINDINGS).index]


def _sentence(outcome: str, rows: pd.DataFrame, markers: dict[str, str]) -> list[str | Mention]:
    lead = rows.iloc[0]

    def listed(features: list[Any]) -> list[str | Mention]:
        named = features if len(features) <= _N_NAMED + 1 else features[:_N_NAMED]
        parts = [part for each in named for part in (", ", Mention(str(each), outcome, str(lead["cell_type"])))][1:]
        return [*parts, f" and {len(features) - len(named):,} more" * (len(features) > len(named))]

    marked = f" (marked by {markers[lead['cell_type']]})" if lead["cell_type"] in markers else ""
    parts = [f"In {_as_noun(lead['cell_type'])}{marked}, ", *listed([lead["feature"]])]
    if lead["driver"] == UNEXPLAINED:
        parts.append(
            f" changes with place, which explains {lead['r2_spatial']:.0%} of its variance, but follows no one driver."
        )
        others = {"do so": rows["feature"][1:]}
    else:
        parts.append(_change(lead))
        by_direction = sorted(rows[1:].groupby("direction")["feature"], key=lambda each: each[0] != lead["direction"])
        others = {_VERBS[direction]: own for direction, own in by_direction}
    for verb, features in others.items():
        if len(features):
            parts += [f" Others that {verb}: ", *listed(list(features)), "."]
    return parts


def _as_noun(cell_type: str) -> str:
    return f"type {cell_type}" if cell_type.isdecimal() else cell_type


def _change(row: pd.Series) -> str:
    size = abs(row["effect"])
    low, high = sorted(row[["lower", "upper"]] * np.sign(row["effect"]))
    digits = max(-int(np.floor(np.log10(min(size / 10, (high - low) / 2) or 1))), 0)
    words = f" {_VERBS[row['direction']]}s by {size:,.{digits}f} ({low:,.{digits}f} to {high:,.{digits}f}) "
    if row["direction"] in ("peak", "dip"):
        return f"{words}at middle values of {row['driver']}, which spans {row['driver_range']}."
    if row["n_neighbours"]:
        return f"{words}as the share of {_as_noun(row['driver'])} goes from {row['driver_range']} neighbours."
    return f"{words}as {row['driver']} goes from {row['driver_range']}."
