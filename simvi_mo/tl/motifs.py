"""Motifs in the peaks of a MuData: sites, enrichment and deviations per cell."""

import os
from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
from scipy import sparse

from simvi_mo._utils.files import PathLike
from simvi_mo._utils.lookup import as_list, select
from simvi_mo.data.access import Data, pick_modality, rows_in, take_rows
from simvi_mo.data.spatialdata import takes_spatialdata
from simvi_mo.errors import InputError, not_found
from simvi_mo.regulatory.enrichment import enrichment
from simvi_mo.regulatory.matches import MotifMatches, match_motifs
from simvi_mo.regulatory.motifs import Motif, jaspar_motifs, read_motifs, require_distinct
from simvi_mo.regulatory.peaks import locate_peaks
from simvi_mo.tl.inputs import column_totals, peak_matrix, peak_modality, unlike_counts

#: A JASPAR or MEME file, `Motif` objects, or ids and names of JASPAR motifs.
Motifs: TypeAlias = PathLike | Sequence[Motif | str]


def load_motifs(motifs: Motifs | None = None, *, release: str | None = None, taxon: str = "vertebrates") -> list[Motif]:
    """Give motifs from a file or from JASPAR's CORE collection.

    Parameters
    ----------
    motifs
        The path of a JASPAR or MEME file; or a list of `Motif` objects, JASPAR ids (with or without version) and
        factor names. By default, every motif of the taxon.
    release
        Such as ``"JASPAR2020"``. By default, the newest that pyjaspar bundles.
    taxon
        Such as ``"insects"``, ``"plants"`` or ``"all"``.

    Returns
    -------
    A list of `Motif` objects. A factor's name gives every matrix of that name.

    Examples
    --------
    >>> [motif.name for motif in smo.tl.load_motifs(["MA0139", "SPI1"], release="JASPAR2020")]
    ['CTCF', 'SPI1']
    """
    if motifs is None:
        return list(jaspar_motifs(release, taxon))
    if isinstance(motifs, str | os.PathLike):
        found = read_motifs(motifs)
    else:
        found = []
        for wanted in as_list(motifs):
            found += [wanted] if isinstance(wanted, Motif) else _named(jaspar_motifs(release, taxon), wanted)
        found = list(dict.fromkeys(found))
    if not found:
        raise InputError("`motifs` is empty. Name at least one, or leave it out to use JASPAR's.")
    require_distinct(found)
    return found


def motif_counts(
    motif: str, *, motifs: Motifs | None = None, release: str | None = None, taxon: str = "vertebrates"
) -> pd.DataFrame:
    """Give the count matrix of a motif: what a sequence logo draws.

    Parameters
    ----------
    motif
        A matrix id, with or without version, or a factor's name. Of several matches, the first is taken.
    motifs, release, taxon
        As in `load_motifs`.

    Returns
    -------
    A DataFrame with a row per position, from 0.

    ``A``, ``C``, ``G``, ``T`` : float
        The number of known sites with that base.
    ``attrs["id"]``, ``attrs["name"]`` : str
        The matrix id and the factor's name.

    Examples
    --------
    >>> smo.tl.motif_counts("CTCF", release="JASPAR2020").shape
    (19, 4)
    """
    found = _named(load_motifs(motifs, release=release, taxon=taxon), motif)[0]
    table = pd.DataFrame(found.counts.T.copy(), columns=list("ACGT"))
    table.attrs = {"id": found.id, "name": found.name}
    return table


@takes_spatialdata
def scan_motifs(
    data: Data,
    genome: PathLike,
    *,
    motifs: Motifs | None = None,
    release: str | None = None,
    taxon: str = "vertebrates",
    pvalue: float = 5e-5,
    modality: str | None = None,
) -> MotifMatches:
    """Find the peaks that hold a site of each motif, on either strand. Nothing is written.

    Parameters
    ----------
    data
        A MuData or AnnData with peaks, located by their names or by the var columns chrom, start and end.
    genome
        A FASTA file, plain or compressed with gzip or bgzip. Peaks on contigs that it lacks are skipped and counted.
    motifs, release, taxon
        As in `load_motifs`.
    pvalue
        The chance that random bases make a site at one position and strand. A motif too short to be that rare matches
        its best sequence only, and is marked ``short``.
    modality
        By default, the one whose features are peaks.

    Returns
    -------
    The `MotifMatches`.

    Examples
    --------
    >>> genome = smo.datasets.simulate_genome(mdata, "genome.fa")
    >>> smo.tl.scan_motifs(mdata, genome, motifs=["MA0139", "MA0080"])
    MotifMatches(300 peaks × 2 motifs, 0 skipped)
    """
    peaks = locate_peaks(pick_modality(data, peak_modality(data, modality)).var)
    return match_motifs(peaks, genome, load_motifs(motifs, release=release, taxon=taxon), pvalue)


@takes_spatialdata
def motif_enrichment(
    data: Data,
    peaks: Iterable[Any],
    *,
    genome: PathLike | None = None,
    background: Iterable[Any] | None = None,
    versus: Iterable[Any] | None = None,
    motifs: Motifs | None = None,
    release: str | None = None,
    taxon: str = "vertebrates",
    matches: MotifMatches | None = None,
    modality: str | None = None,
    layer: str | None = None,
    fit_key: str | None = None,
) -> pd.DataFrame:
    """Test each motif for enrichment in a set of peaks, at equal GC content, accessibility and length.

    Parameters
    ----------
    data
        A MuData or AnnData, fitted or not. It is not changed.
    peaks
        Names, or a mask.
    genome, motifs, release, taxon, modality
        As in `scan_motifs`.
    background
        The peaks that were tested, with or without `peaks`. By default, all that have counts.
    versus
        A second set of peaks to compare with, in place of a background. The test is then two-sided, and motifs of the
        second set have negative enrichments. Peaks in both sets are left out.
    matches
        A result of `scan_motifs`, in place of `genome`.
    layer
        The values that measure accessibility. By default the fit's layer, else ``"counts"``, else ``"X"``.
    fit_key
        The `key_added` of that fit. By default, the unnamed or only one.

    Returns
    -------
    A DataFrame with a row per motif, indexed by its matrix id, in order of rising p-value.

    ``name`` : str
        The factor's name.
    ``log2_enrichment`` : float
        The log2 of ``share`` over ``share_background``, with 0.5 over the effective number of peaks added to each.
    ``pval`` : float
        One-sided, for enrichment; two-sided with `versus`.
    ``qval`` : float
        Benjamini–Hochberg, with each motif family counted as one discovery.
    ``score`` : float
        The t statistic, positive for enrichment.
    ``n_peaks`` : int
        Those of `peaks` that have a site.
    ``share``, ``share_background`` : float
        The share of `peaks`, and of the others, that have a site, from 0 to 1. Peaks are weighted so that GC content,
        accessibility and length balance.
    ``family`` : str
        The id of the best-ranked motif that is near-identical to this one, which may be itself.
    ``leads_family`` : bool
        Whether it is itself. These rows are a non-redundant list.
    ``short`` : bool
        Whether the motif is too short to reach the scan's p-value.
    ``attrs["n_peaks"]``, ``attrs["n_background"]``, ``attrs["n_skipped"]`` : int
        The peaks tested, those compared with, and those left out for lack of a sequence.

    Examples
    --------
    >>> genome = smo.datasets.simulate_genome(mdata, "genome.fa")
    >>> opened = mdata["atac"].var.query("true_cause == 'chromatin' and true_slope > 0").index
    >>> smo.tl.motif_enrichment(mdata, opened, genome=genome, motifs=["MA0139", "MA0080"])["name"].iloc[0]
    'CTCF'
    """
    modality = peak_modality(data, modality)
    names = pick_modality(data, modality).var_names
    if background is not None and versus is not None:
        raise InputError("Give either `background` or `versus`, not both.")
    chosen = select(names, peaks, "peaks")
    if not chosen.any():
        raise InputError("`peaks` is empty, so there is nothing to test. Check that any peak passed your threshold.")
    totals = column_totals(peak_matrix(data, modality, layer, fit_key))
    if (totals < -1e-3).any():
        raise InputError("The peaks have negative values, so they look scaled. Name the counts with layer=.")
    given = background if versus is None else versus
    others = totals > 0 if given is None else select(names, given, "peaks")
    chosen, others = chosen if versus is None else chosen & ~others, others & ~chosen
    matches = _matches(data, modality, matches, genome, motifs=motifs, release=release, taxon=taxon)
    return enrichment(matches, chosen, others, totals, two_sided=versus is not None)


@takes_spatialdata
def motif_deviations(
    data: Data,
    *,
    genome: PathLike | None = None,
    motifs: Motifs | None = None,
    release: str | None = None,
    taxon: str = "vertebrates",
    matches: MotifMatches | str | None = None,
    gc_key: str = "gc",
    modality: str | None = None,
    layer: str | None = None,
    fit_key: str | None = None,
) -> pd.DataFrame:
    """Score, as chromVAR does, how much more open each motif's peaks are in each cell than peaks like them.

    Parameters
    ----------
    data
        A MuData or AnnData, fitted or not. It is not changed.
    genome, motifs, release, taxon, modality
        As in `scan_motifs`.
    matches
        In place of `genome`: a result of `scan_motifs`, or the ``varm`` key of your own peaks × motifs matrix.
    gc_key
        With a ``varm`` key, the var column of GC content.
    layer
        The counts. By default the fit's layer, else ``"counts"``, else ``"X"``.
    fit_key
        The `key_added` of that fit. By default, the unnamed or only one.

    Returns
    -------
    A float32 DataFrame of cells × matrix ids of z-scores, ready to be an outcome of `spatial_effects`. They are NaN for
    a cell without counts and for a motif without peaks.

    Examples
    --------
    >>> genome = smo.datasets.simulate_genome(mdata, "genome.fa")
    >>> smo.tl.motif_deviations(mdata, genome=genome, motifs=["MA0139", "MA0080"]).shape
    (800, 2)
    """
    from simvi_mo.regulatory.deviations import deviations

    modality = peak_modality(data, modality)
    counts = peak_matrix(data, modality, layer, fit_key)
    if evidence := unlike_counts(counts):
        raise InputError(f"Deviations need raw or binary counts, but the values {evidence}. Name counts with layer=.")
    if isinstance(matches, str):
        hits, gc, names = _stored_matches(pick_modality(data, modality), matches, gc_key)
    else:
        found = _matches(data, modality, matches, genome, motifs=motifs, release=release, taxon=taxon)
        hits, gc, names = found.hits, found.peaks["gc"].to_numpy(), found.motifs.index
    totals = column_totals(counts)
    if not totals[np.isfinite(gc)].any():
        raise InputError("No peak has both counts and a GC content. Check the layer and the genome.")
    scores = take_rows(deviations(counts, hits, gc, totals), rows_in(data, modality))
    return pd.DataFrame(scores, index=data.obs_names, columns=names, copy=False)


def _named(motifs: Sequence[Motif], wanted: str) -> list[Motif]:
    key = str(wanted).lower()
    found = [each for each in motifs if key in (each.id.lower(), each.id.lower().split(".")[0], each.name.lower())]
    if not found:
        choices = [name for each in motifs for name in (each.id, each.name)]
        raise not_found(wanted, "the motifs", choices, "Versions differ between releases: check release and taxon.")
    return found


def _matches(data: Data, modality: str, matches: Any, genome: PathLike | None, **source: Any) -> MotifMatches:
    if matches is None and genome is not None:
        return scan_motifs(data, genome, modality=modality, **source)
    if not isinstance(matches, MotifMatches):
        raise InputError("Give the FASTA file as genome=, or the result of scan_motifs as matches=.")
    if genome is not None or source["motifs"] is not None or source["release"] is not None:
        raise InputError("`matches` already fixes the genome and the motifs. Pass those to scan_motifs instead.")
    if not matches.peaks.index.equals(pick_modality(data, modality).var_names):
        raise InputError("`matches` was made for other peaks, or another order. Run scan_motifs on these data.")
    return matches


def _stored_matches(adata: Any, key: str, gc_key: str) -> tuple[sparse.csr_matrix, np.ndarray, pd.Index]:
    if key not in adata.varm:
        raise not_found(key, "varm", adata.varm)
    if gc_key not in adata.var:
        raise not_found(gc_key, "var", adata.var.columns, "Name the column of GC content with gc_key.")
    stored = adata.varm[key]
    names = stored.columns if isinstance(stored, pd.DataFrame) else pd.RangeIndex(stored.shape[1]).astype(str)
    return sparse.csr_matrix(stored > 0), adata.var[gc_key].to_numpy(np.float64), names
