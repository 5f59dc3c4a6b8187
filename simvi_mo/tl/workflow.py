"""The paper's multiome analysis in one call: states, their peaks, the peaks' motifs, and the genes they link."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from simvi_mo._utils.files import PathLike
from simvi_mo._utils.progress import logger, progress
from simvi_mo.data.access import Data, categories, obs_column, pick_modality
from simvi_mo.data.spatialdata import takes_spatialdata
from simvi_mo.differential.contrast import TooFewError
from simvi_mo.errors import InputError, require_effects
from simvi_mo.regulatory.enrichment import enrichment
from simvi_mo.regulatory.matches import MotifMatches
from simvi_mo.tl.adjustment import differential_covariates, fit_behind
from simvi_mo.tl.clusters import require_free_states, states
from simvi_mo.tl.driver_response import DriverResponse
from simvi_mo.tl.genes import peak_genes
from simvi_mo.tl.inputs import (
    Selection,
    column_totals,
    feature_names,
    match_genes,
    modality_with,
    peak_matrix,
    peak_modality,
    select_cells,
)
from simvi_mo.tl.markers import differential
from simvi_mo.tl.motifs import Motifs, scan_motifs

if TYPE_CHECKING:
    from simvi_mo.effects import Effects

LINK_COLUMNS = [
    "group", "peak", "peak_log2fc", "peak_qval", "motif", "motif_log2_enrichment", "motif_qval",
    "factor", "factor_mean", "factor_log2fc", "factor_qval", "target", "tss_distance", "target_log2fc", "target_qval",
]  # fmt: skip
_DRIVER_LINK_COLUMNS = [name.replace("log2fc", "effect") for name in LINK_COLUMNS if name != "factor_mean"]
_TEST_COLUMNS = ["log2fc", "pval", "qval", "score", "mean_group", "mean_reference"]
_MOTIF_COLUMNS = [
    "name", "log2_enrichment", "pval", "qval", "score", "n_peaks", "share", "share_background", "family",
    "leads_family", "short",
]  # fmt: skip


@dataclass(frozen=True, repr=False)
class Regulation:
    """What `regulatory_workflow` found. The tables are long, with the state or other label under ``group``.

    Attributes
    ----------
    states : Series
        Each cell's label, or NaN. For a driver, ``"high"`` and ``"low"`` split the type at its median exposure.
    peaks : DataFrame
        A row per group and peak, for that group against the rest.

        ``group`` : label
            One of `states`.
        ``peak`` : str
            The peak's name.
        ``log2fc``, ``pval``, ``qval``, ``score``, ``mean_group``, ``mean_reference`` : float
            As in `differential`. A driver has only ``pval`` and ``qval`` of these, as in `Effects.drivers`.
        ``effect`` : float
            For a driver only: the effect of `Effects.drivers` under ``"high"``, and its negative under ``"low"``, in
            the units of the modality's effects.
        ``robustness`` : float
            For a driver only: as in `Effects.drivers`.
    motifs : DataFrame
        A row per group and motif, for the peaks that are more open in that group.

        ``group`` : label
            One of `states`.
        ``motif`` : str
            The matrix id.
        ``name``, ``log2_enrichment``, ``pval``, ``qval``, ``score``
            The factor and the test, as in `motif_enrichment`.
        ``n_peaks``, ``share``, ``share_background``, ``family``, ``leads_family``, ``short``
            As in `motif_enrichment`.
    genes : DataFrame
        A row per group and gene. It is empty if no other modality has the factors or targets.

        ``gene`` : str
            The gene's name.
        ``group``, ``log2fc``, ``pval``, ``qval``, ``score``, ``mean_group``, ``mean_reference``
            As in `peaks`.
        ``effect``, ``robustness`` : float
            For a driver only: as in `peaks`.
    links : DataFrame
        A row for each enriched motif's factor in each of a group's more open peaks that holds it. A gene that was not
        measured has NaN for its numbers.

        ``group``, ``peak``, ``motif``
            As in `peaks` and `motifs`.
        ``peak_log2fc``, ``peak_qval`` : float
            The peak's ``log2fc`` and ``qval`` in `peaks`.
        ``motif_log2_enrichment``, ``motif_qval`` : float
            The motif's ``log2_enrichment`` and ``qval`` in `motifs`.
        ``factor`` : str
            The gene of the motif's transcription factor.
        ``factor_mean``, ``factor_log2fc``, ``factor_qval`` : float
            Its ``mean_group``, ``log2fc`` and ``qval`` in `genes`.
        ``target`` : str
            The peak's ``gene`` in `peak_genes`; NaN without a `gtf`.
        ``tss_distance`` : float
            Base pairs from the target's transcription start site, negative upstream.
        ``target_log2fc``, ``target_qval`` : float
            The target's ``log2fc`` and ``qval`` in `genes`.
        ``peak_effect``, ``factor_effect``, ``target_effect`` : float
            For a driver, each one's ``effect``, in place of the fold changes and ``factor_mean``.
    matches : MotifMatches
        The scan. ``matches.matrices[id].counts`` is a motif's count matrix.
    notes : list of str
        Why a group is missing from a table.

    Examples
    --------
    >>> genome = smo.datasets.simulate_genome(mdata, "genome.fa")
    >>> found = smo.tl.regulatory_workflow(mdata, groupby="niche", genome=genome, motifs=["MA0139"])
    >>> isinstance(found, smo.tl.Regulation), list(found.peaks)[:3]
    (True, ['group', 'peak', 'log2fc'])
    """

    states: pd.Series
    peaks: pd.DataFrame
    motifs: pd.DataFrame
    genes: pd.DataFrame
    links: pd.DataFrame
    matches: MotifMatches
    notes: list[str]

    def __repr__(self) -> str:
        n_peaks, n_motifs = (int((table["qval"] < 0.05).sum()) for table in (self.peaks, self.motifs))
        return f"Regulation({self.states.nunique()} groups; at q < 0.05, {n_peaks:,} peak and {n_motifs:,} motif rows)"


@takes_spatialdata
def regulatory_workflow(
    data: Data,
    effects: Effects | None = None,
    *,
    genome: PathLike,
    gtf: PathLike | None = None,
    cell_type: str | None = None,
    driver: str | None = None,
    groupby: str | None = None,
    cells: Selection | None = None,
    n_states: int | None = None,
    covariates: str | Sequence[str] = (),
    sample_key: str | None = None,
    motifs: Motifs | None = None,
    release: str | None = None,
    taxon: str = "vertebrates",
    modality: str | None = None,
    gene_modality: str | None = None,
    max_qval: float = 0.05,
    key_added: str = "state",
    fit_key: str | None = None,
    seed: int = 0,
) -> Regulation:
    """Cluster effects into states, find each state's peaks and their motifs, and link those to genes.

    Parameters
    ----------
    data
        A MuData or AnnData with peaks.
    effects
        A result of `spatial_effects`, usually on ``"atac:X_lsi"``.
    genome, motifs, release, taxon, modality
        As in `scan_motifs`.
    gtf
        As in `peak_genes`. Without it, links have no target.
    cell_type, driver
        Start from this type's response to this neighbour type or exposure of `effects`, in place of states. Every peak
        and gene is tested for it as in `Effects.drivers`. The groups are ``"high"`` and ``"low"``: where the peak is
        more open.
    groupby
        An obs column, such as niches, to use in place of `effects` and states.
    cells, n_states, key_added, seed
        As in `states`.
    covariates, sample_key, fit_key
        As in `differential`.
    gene_modality
        The modality of the factors and targets. By default, the one that has most of them.
    max_qval
        Peaks and motifs go on to the next step if their q-value is lower.

    Returns
    -------
    The `Regulation`. For states, also writes ``obs[key_added]`` and ``uns[key_added]``.

    Examples
    --------
    >>> files = {"genome": smo.datasets.simulate_genome(mdata, "genome.fa"), "motifs": ["MA0139", "MA0080"]}
    >>> by_state = smo.tl.regulatory_workflow(mdata, fx, n_states=2, **files)
    >>> by_driver = smo.tl.regulatory_workflow(mdata, fx, cell_type="fibroblast", driver="macrophage", **files)
    >>> list(by_driver.peaks)
    ['group', 'peak', 'effect', 'pval', 'qval', 'robustness']
    """
    if (effects is None) == (groupby is None):
        raise InputError(
            "Give either the result of spatial_effects, to cluster into states, or an obs column as groupby."
        )
    if (cell_type is None) != (driver is None) or (driver is not None and effects is None):
        raise InputError("To start from a response, give the result of spatial_effects with both cell_type and driver.")
    if driver is not None and (n_states or covariates or sample_key):
        raise InputError(
            "n_states, covariates and sample_key do not apply to a driver. Give covariates to spatial_effects."
        )
    modality, response = peak_modality(data, modality), None
    if effects is not None:
        require_effects(effects)
        fit_key = fit_key or effects.params.get("fit_key")
        if cell_type is not None and driver is not None:
            response = DriverResponse(data, effects, cell_type, driver, cells)
    elif groupby is not None:
        fit_key = fit_key or fit_behind(data, groupby)
    # Files and keys are checked first, so that a wrong one leaves the data as they were.
    differential_covariates(data, covariates)
    if effects is not None and response is None:
        require_free_states(data, key_added)
    for key in filter(None, [sample_key, groupby]):
        obs_column(data, key)
    if gene_modality is not None:
        pick_modality(data, gene_modality)
    targets = peak_genes(data, gtf, modality=modality) if gtf is not None else None
    matches = scan_motifs(data, genome, motifs=motifs, release=release, taxon=taxon, modality=modality)
    totals = column_totals(peak_matrix(data, modality, None, fit_key))
    if gene_modality is None:
        gene_modality = _gene_modality(data, matches, targets)
    notes: list[str] = []
    if response is not None:
        labels, peak_tables = response.labels(), response.by_side(modality)
        gene_tables = {} if gene_modality is None else response.by_side(gene_modality)
    else:
        groupby = groupby or key_added
        if effects is not None:
            states(data, effects, cells=cells, n_states=n_states, key_added=key_added, seed=seed)
        labels = pd.Series(categories(data, groupby), data.obs_names, name=groupby).where(select_cells(data, cells))
        options = {"cells": cells, "covariates": covariates, "sample_key": sample_key, "fit_key": fit_key}
        peak_tables, gene_tables, notes = _against_the_rest(data, labels, modality, gene_modality, options)

    motif_tables, links = {}, []
    for group, peaks in peak_tables.items():
        opened = ((peaks["qval"] < max_qval) & (peaks["effect" if response else "score"] > 0)).to_numpy()
        try:
            found = enrichment(matches, opened, peaks["pval"].notna().to_numpy() & ~opened, totals, two_sided=False)
        except TooFewError:
            notes.append(f"Group {group}: {opened.sum()} peaks are more open than in the rest, too few for motifs.")
            continue
        motif_tables[group] = found
        enriched = found[found["qval"] < max_qval]
        links.append(_links(matches, peaks, opened, enriched, targets, gene_tables.get(group)).assign(group=group))
    for note in notes:
        logger.info(note)
    return Regulation(
        states=labels.cat.set_categories(sorted(labels.dropna().unique())),
        peaks=_stack(peak_tables, "peak", _TEST_COLUMNS),
        motifs=_stack(motif_tables, "motif", _MOTIF_COLUMNS),
        genes=_stack(gene_tables, "gene", _TEST_COLUMNS),
        links=pd.concat([table for table in links if len(table)] or [pd.DataFrame()], ignore_index=True).reindex(
            columns=_DRIVER_LINK_COLUMNS if response else LINK_COLUMNS
        ),
        matches=matches,
        notes=notes,
    )


def _against_the_rest(
    data: Data, labels: pd.Series, modality: str, gene_modality: str | None, options: dict[str, Any]
) -> tuple[dict[str, pd.DataFrame], dict[str, pd.DataFrame], list[str]]:
    """Give each group's table of peaks and of genes, and why any is missing."""
    peaks, genes, notes, groupby = {}, {}, [], str(labels.name)
    for group in progress(sorted(labels.dropna().unique()), "Comparing groups"):
        try:
            peaks[group] = differential(data, modality, groupby=groupby, group=group, **options)
            if gene_modality is not None:
                genes[group] = differential(data, gene_modality, groupby=groupby, group=group, **options)
        except TooFewError as error:
            notes.append(f"Group {group}: {error}")
    return peaks, genes, notes


def _gene_modality(data: Data, matches: MotifMatches, targets: pd.DataFrame | None) -> str | None:
    names = pd.Series([factor for motif in matches.matrices.values() for factor in motif.factors], dtype=object)
    if targets is not None:
        names = pd.concat([names, targets["gene"].dropna(), targets["gene_id"].dropna()]).drop_duplicates()
    best = modality_with(data, names)
    return best if match_genes(names, feature_names(data, best)).count() else None


def _stack(tables: dict[str, pd.DataFrame], feature: str, columns: list[str]) -> pd.DataFrame:
    if not tables:
        return pd.DataFrame(columns=["group", feature, *columns]).astype({"pval": float, "qval": float})
    return pd.concat(tables, names=["group", feature]).reset_index()


def _links(
    matches: MotifMatches,
    peaks: pd.DataFrame,
    opened: np.ndarray,
    enriched: pd.DataFrame,
    targets: pd.DataFrame | None,
    genes: pd.DataFrame | None,
) -> pd.DataFrame:
    rows = np.flatnonzero(opened)[np.argsort(peaks["pval"].to_numpy()[opened], kind="stable")]
    motif, peak = matches.hits[rows][:, matches.motifs.index.get_indexer(enriched.index)].T.tocsr().nonzero()
    parts = [
        peaks.filter(["log2fc", "effect", "qval"]).iloc[rows[peak]].add_prefix("peak_").reset_index(names="peak"),
        enriched[["log2_enrichment", "qval"]].iloc[motif].add_prefix("motif_").reset_index(names="motif"),
    ]
    if targets is not None:
        parts.append(targets.iloc[rows[peak]].rename(columns={"gene": "target"}).reset_index(drop=True))
    table = pd.concat(parts, axis=1)
    table["factor"] = table["motif"].map({name: matches.matrices[name].factors for name in enriched.index})
    table = table.explode("factor", ignore_index=True)
    if genes is None:
        return table
    genes = genes[~genes.index.duplicated()].rename(columns={"mean_group": "mean"})
    genes = genes.filter(["mean", "log2fc", "effect", "qval"])
    measured = {"factor": match_genes(table["factor"], genes.index)}
    if targets is not None:
        by_name = match_genes(table["target"], genes.index)
        measured["target"] = by_name.where(by_name.notna(), match_genes(table["gene_id"], genes.index))
    expression = [
        genes.reindex(names).add_prefix(f"{role}_").reset_index(drop=True) for role, names in measured.items()
    ]
    return pd.concat([table, *expression], axis=1)
