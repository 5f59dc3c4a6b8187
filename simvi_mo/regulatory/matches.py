"""Which peaks hold which motifs."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd
from scipy import sparse

from simvi_mo._utils.files import PathLike
from simvi_mo.errors import InputError
from simvi_mo.regulatory.motifs import Motif, similarities
from simvi_mo.regulatory.sequences import peak_sequences


@dataclass(frozen=True, eq=False, repr=False)
class MotifMatches:
    """The result of `scan_motifs`, for enrichment, deviations and links to share.

    Attributes
    ----------
    hits : csr_matrix
        Peaks × motifs, True where the peak has a site.
    peaks : DataFrame
        A row per peak, indexed by its name.

        ``gc`` : float
            The share of G and C among its known bases, from 0 to 1. NaN for a skipped peak.
        ``length`` : int
            Its known bases, in base pairs. 0 for a skipped peak.
    motifs : DataFrame
        A row per motif, indexed by its matrix id.

        ``name`` : str
            The factor's name.
        ``site_pvalue`` : float
            The chance that random bases make a site, per position and strand.
        ``short`` : bool
            Whether that exceeds the p-value asked for.
    matrices : dict
        Each id's `Motif`.

    Examples
    --------
    >>> matches = smo.tl.scan_motifs(mdata, smo.datasets.simulate_genome(mdata, "genome.fa"), motifs=["MA0139"])
    >>> isinstance(matches, smo.tl.MotifMatches), matches.hits.shape
    (True, (300, 1))
    """

    hits: sparse.csr_matrix
    peaks: pd.DataFrame
    motifs: pd.DataFrame
    matrices: dict[str, Motif]

    @property
    def n_skipped(self) -> int:
        """The number of peaks on contigs that the genome lacks, or without a known base."""
        return int(self.peaks["gc"].isna().sum())

    @cached_property
    def similarity(self) -> np.ndarray:
        return similarities(list(self.matrices.values()))

    def __repr__(self) -> str:
        return f"MotifMatches({len(self.peaks):,} peaks × {len(self.motifs):,} motifs, {self.n_skipped:,} skipped)"


def match_motifs(peaks: pd.DataFrame, genome: PathLike, motifs: Sequence[Motif], pvalue: float) -> MotifMatches:
    """Scan located peaks."""
    from simvi_mo.regulatory.scanning import scan

    sequences = peak_sequences(peaks, genome)
    gc, length = sequences.composition()
    if not length.any():
        raise InputError(f"{genome} has only unknown bases at the peaks. Give the unmasked or soft-masked genome.")
    hits, reached = scan(sequences, motifs, pvalue)
    about = {"name": [motif.name for motif in motifs], "site_pvalue": reached, "short": reached > pvalue}
    return MotifMatches(
        hits,
        pd.DataFrame({"gc": gc, "length": length}, index=peaks.index),
        pd.DataFrame(about, index=pd.Index([motif.id for motif in motifs], name="motif")),
        {motif.id: motif for motif in motifs},
    )
