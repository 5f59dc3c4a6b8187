"""Say in plain words whether the fit and its effects can be trusted."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from scipy import stats

from simvi_mo.report.analysis import Analysis

if TYPE_CHECKING:
    from simvi_mo.effects import Effects

MAX_FLAGGED_CELLS, MAX_DOUBTFUL_CALLS, MAX_FALSE_POSITIVES = 0.2, 0.5, 0.1


@dataclass
class Verdict:
    doubts: list[str] = field(default_factory=list)
    findings: list[str] = field(default_factory=list)

    @property
    def headline(self) -> str:
        return "Read these results with care" if self.doubts else "The fit and its effects passed the checks"

    def add(self, line: str, *, doubt: bool = False) -> None:
        (self.doubts if doubt else self.findings).append(line)


def judge(analysis: Analysis) -> Verdict:
    diagnostics = analysis.diagnostics
    verdict = Verdict([*diagnostics.problems, *analysis.failures], [diagnostics.verdict] if diagnostics.ok else [])
    for name, effects in analysis.effects.items():
        _judge_calls(verdict, name, effects)
        if name in analysis.controls:
            _judge_control(verdict, name, analysis.controls[name])
    if shares := [effects.flagged.mean() for effects in analysis.effects.values() if effects.flagged.any()]:
        verdict.add(
            f"In {max(shares):.1%} of the cells, an effect cannot be told from identity: cells like them occur in one "
            "kind of surroundings only.",
            doubt=max(shares) > MAX_FLAGGED_CELLS,
        )
    if analysis.regulation is not None:
        motifs = analysis.regulation.motifs.query("qval < 0.05").sort_values("pval")
        best = motifs.loc[motifs["leads_family"].astype(bool), "name"].unique()[:3]
        verdict.add(f"Most enriched motifs: {', '.join(best)}." if len(best) else "No motif is enriched at q < 0.05.")
    verdict.findings += analysis.notes
    return verdict


def _judge_calls(verdict: Verdict, name: str, effects: Effects) -> None:
    counts = effects.table["call"].value_counts()
    responses, spilt, confounded, untested = (
        counts.get(call, 0) for call in ("response", "spill-over", "confounded", "untested")
    )
    causes = effects.params.get("exposure") or ["surroundings"]
    cause = causes[0] if len(causes) == 1 else "an exposure"
    line = f"{name}: {responses:,} of {counts.sum() - untested:,} tested features respond to {cause} (q < 0.05)."
    kinds = {"are spill-over from neighbours": spilt, "cannot be told from identity": confounded}
    if apart := [f"{count:,} that {words}" for words, count in kinds.items() if count]:
        line += f" Not counted as responses: {' and '.join(apart)}."
    if responses > max(counts.sum() / 2, 20):
        line += " With so many, q says little: rank them by spatial R²."
    mostly_doubtful = spilt + confounded > MAX_DOUBTFUL_CALLS * (responses + spilt + confounded)
    verdict.add(line, doubt=mostly_doubtful or untested == counts.sum())


def _judge_control(verdict: Verdict, name: str, control: Effects) -> None:
    pvalues = control.table["pval"].dropna()
    n_small = int((pvalues < 0.05).sum())
    inflated = n_small > max(MAX_FALSE_POSITIVES * len(pvalues), stats.binom.ppf(0.99, len(pvalues), 0.05))
    verdict.add(
        f"{name}: with positions shuffled, {n_small:,} of {len(pvalues):,} features have p < 0.05; "
        "valid tests give about 5% or fewer."
        + (" The p-values are too small: do not rely on them." if inflated else ""),
        doubt=inflated,
    )
