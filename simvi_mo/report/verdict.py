"""Say in plain words whether the fit and its effects can be trusted, and what to do if not."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from math import ceil

from scipy import stats

from simvi_mo.diagnostics import Doubt, doubts_about
from simvi_mo.effects.calls import Q_THRESHOLD
from simvi_mo.pl.features import condition_names
from simvi_mo.report.analysis import Analysis, by_pvalue
from simvi_mo.vae.objective import PENALTY_WEIGHTS

MAX_FLAGGED_CELLS, MAX_DOUBTFUL_CALLS, MAX_FALSE_POSITIVES = 0.2, 0.5, 0.1
_N_NAMED = 5


@dataclass
class Verdict:
    doubts: list[Doubt]
    notes: list[str]

    @property
    def headline(self) -> str:
        return "Read these results with care" if self.doubts else "The fit and its effects passed the checks"


def judge(analysis: Analysis) -> Verdict:
    remarks = [
        *_of_the_fit(analysis),
        *(Doubt(failure, "The other results do not depend on it.") for failure in analysis.failures),
    ]
    for name in analysis.tables:
        remarks += _of_calls(analysis, name)
    for name in analysis.controls:
        remarks.append(_of_control(analysis, name))
    if analysis.applied_model:
        remarks.append(
            f"The saved model {analysis.applied_model} was applied to these {analysis.noun}. The checks and curves of "
            "the fit describe the data on which it was trained; niches and effects were estimated here."
        )
    remarks += [*_of_comparisons(analysis), *_of_identity(analysis), *_of_motifs(analysis), *analysis.notes]
    return Verdict(
        [each for each in remarks if isinstance(each, Doubt)], [each for each in remarks if isinstance(each, str)]
    )


def _of_the_fit(analysis: Analysis) -> list[Doubt | str]:
    config, diagnostics = analysis.fit.record.settings.config, analysis.diagnostics
    if diagnostics.ok:
        return [diagnostics.verdict.replace("cells", analysis.noun)]
    n_fitted = analysis.overall.n_fitted if analysis.overall else analysis.data.n_obs
    epochs = config.epochs or ceil(analysis.n_steps * config.batch_size / n_fitted)
    weight = f"{4 * (config.penalty_weight or PENALTY_WEIGHTS[config.penalty]):g}"
    return [*doubts_about(diagnostics, command=analysis.from_command, epochs=max(3 * epochs, 20), weight=weight)]


def _of_calls(analysis: Analysis, name: str) -> Iterator[Doubt | str]:
    counts = analysis.tables[name].table["call"].value_counts()
    responses, spilt, confounded, untested = (
        counts.get(call, 0) for call in ("response", "spill-over", "confounded", "untested")
    )
    if untested == counts.sum():
        remedy = (
            "The note in its table says why. A test needs 20 measured cells of a type, and 10 values above the least."
        )
        yield Doubt(f"{name}: no feature could be tested.", "", remedy)
        return
    causes = analysis.params(name).get("exposure") or ["surroundings"]
    cause = causes[0] if len(causes) == 1 else "an exposure"
    line = f"{name}: {responses:,} of {counts.sum() - untested:,} tested features respond to {cause} (q < 0.05)."
    kinds = {"are spill-over from neighbours": spilt, "cannot be told from identity": confounded}
    if apart := [f"{count:,} that {words}" for words, count in kinds.items() if count]:
        line += f" Not counted as responses: {' and '.join(apart)}."
    if responses > max(counts.sum() / 2, 20):
        line += " With so many, q says little: rank them by spatial R²."
    yield line
    if spilt + confounded > MAX_DOUBTFUL_CALLS * (responses + spilt + confounded):
        if spilt >= confounded:
            problem, remedy = (
                "is spill-over",
                "Where much of a response's signal spilled in, check its map, or segment more tightly.",
            )
        else:
            problem, remedy = "follows subtypes", f"Give finer cell types with {_labels_option(analysis)}."
        trusted = "These features are set apart, and the responses were tested beyond that."
        yield Doubt(f"{name}: most of what varies in space {problem}.", trusted, remedy)


def _of_control(analysis: Analysis, name: str) -> Doubt | str:
    pvalues = analysis.controls[name].table["pval"].dropna()
    n_small = int((pvalues < 0.05).sum())
    line = (
        f"{name}: with positions shuffled, {n_small:,} of {len(pvalues):,} features have p < 0.05; "
        "valid tests give about 5% or fewer."
    )
    if n_small <= max(MAX_FALSE_POSITIVES * len(pvalues), stats.binom.ppf(0.99, len(pvalues), 0.05)):
        return line
    return Doubt(
        line,
        "The p-values are too small to publish, though the order of the strongest responses may hold.",
        f"Give finer cell types with {_labels_option(analysis)}, and adjust for fields of view or quality with "
        f"{analysis.say('covariates= of spatial_effects', '--covariates')}.",
    )


def _of_comparisons(analysis: Analysis) -> Iterator[str]:
    for name, table in analysis.comparisons.items():
        rows = by_pvalue(table)
        features = rows.loc[rows["qval"] < Q_THRESHOLD, "feature"].unique()
        reference, group = condition_names(table)
        sizes = [f" ({count} patients)" for count in table.attrs.get("n_patients", [])] or ["", ""]
        clearest = f" The clearest: {', '.join(map(str, features[:_N_NAMED]))}." * (len(features) > 0)
        yield (
            f"{name}: {len(features):,} features respond differently in {group}{sizes[1]} and {reference}{sizes[0]}, "
            f"at q < 0.05.{clearest}"
        )


def _of_identity(analysis: Analysis) -> Iterator[Doubt | str]:
    noun = analysis.noun
    if share := max((effects.flagged.mean() for effects in analysis.effects.values()), default=0):
        line = f"In {share:.1%} of the {noun}, an effect cannot be told from identity: their kind keeps to one place."
        trusted = "Responses among the others hold. In these, a response can be a subtype that lives there."
        remedy = "They are yellow in the effect maps: trust a response if it shows outside them too."
        yield Doubt(line, trusted, remedy) if share > MAX_FLAGGED_CELLS else f"{line} They are yellow in effect maps."
    if analysis.tables and noun == "spots":
        yield "A spot holds several cells, so a response can be a change in their mix, or a region's markers."
    elif analysis.tables and not analysis.labels_key:
        yield (
            "No cell types were given, so like cells were grouped. A response can then be a difference between two "
            f"types that share a group. If you have types, give them with {_labels_option(analysis)}."
        )


def _of_motifs(analysis: Analysis) -> Iterator[str]:
    if analysis.regulation is not None:
        motifs = analysis.regulation.motifs.query("qval < @Q_THRESHOLD").sort_values("pval")
        best = motifs.loc[motifs["leads_family"].astype(bool), "name"].unique()[:3]
        yield f"Most enriched motifs: {', '.join(best)}." if len(best) else "No motif is enriched at q < 0.05."


def _labels_option(analysis: Analysis) -> str:
    return analysis.say("by= of spatial_effects", "--labels-key of simvi-mo run")
