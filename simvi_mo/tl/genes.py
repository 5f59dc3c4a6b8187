"""From peaks to genes, and from genes to pathways."""

from collections.abc import Iterable, Mapping

import pandas as pd

from simvi_mo._utils.files import PathLike
from simvi_mo._utils.lookup import as_list
from simvi_mo.data.access import Data, pick_modality
from simvi_mo.data.spatialdata import takes_spatialdata
from simvi_mo.regulatory.genes import genes_at_peaks
from simvi_mo.regulatory.pathways import over_representation, read_gene_sets
from simvi_mo.regulatory.peaks import locate_peaks
from simvi_mo.tl.inputs import peak_modality


@takes_spatialdata
def peak_genes(data: Data, gtf: PathLike, *, modality: str | None = None) -> pd.DataFrame:
    r"""Find the gene whose transcription starts nearest to each peak. Nothing is written.

    Parameters
    ----------
    data
        A MuData or AnnData with peaks.
    gtf
        A GTF file, plain or compressed with gzip, of the peaks' genome build.
    modality
        By default, the one whose features are peaks.

    Returns
    -------
    A DataFrame with a row per peak, indexed by its name. All columns are NaN on a contig without genes.

    ``gene``, ``gene_id`` : str
        The name and id of the gene whose transcription start site is nearest to the peak's centre.
    ``tss_distance`` : float
        Base pairs from that site to the peak's nearest base: 0 if the peak covers it, and negative upstream on the
        gene's strand.
    ``overlapping_gene`` : str
        A gene whose body the peak overlaps, or NaN.
    ``attrs["n_skipped"]`` : int
        The peaks on contigs without genes.

    Examples
    --------
    >>> with open("genes.gtf", "w") as gtf:
    ...     print("chr1", ".", "gene", 1001, 5000, ".", "+", ".", 'gene_id "gene0";', sep="\t", file=gtf)
    >>> smo.tl.peak_genes(mdata, "genes.gtf")["tss_distance"].head(2).to_dict()
    {'chr1:200-700': -301.0, 'chr1:1200-1700': 200.0}
    """
    return genes_at_peaks(locate_peaks(pick_modality(data, peak_modality(data, modality)).var), gtf)


def pathway_enrichment(
    genes: Iterable[str],
    gene_sets: PathLike | Mapping[str, Iterable[str]],
    *,
    background: Iterable[str],
    min_size: int = 5,
) -> pd.DataFrame:
    """Test gene sets for over-representation among `genes`. Names match in any case.

    Parameters
    ----------
    genes
        The genes of interest, such as differential ones or those at differential peaks.
    gene_sets
        A GMT file, or a dict of names to genes.
    background
        Every gene that could have been among `genes`. There is no default: against the whole genome, any list from
        one tissue or one panel looks enriched.
    min_size
        Sets with fewer genes in the background are not tested.

    Returns
    -------
    A DataFrame with a row per tested set, indexed by its name, in order of rising p-value.

    ``log2_enrichment`` : float
        The log2 of ``n_genes`` over the number expected by chance, with 0.5 added to both.
    ``pval`` : float
        Of a one-sided hypergeometric test.
    ``qval`` : float
        Benjamini–Hochberg, over the tested sets.
    ``n_genes`` : int
        The set's genes that are among `genes`.
    ``size`` : int
        The set's genes that are in the background.
    ``genes`` : str
        The names of those `n_genes`, joined by commas.

    Examples
    --------
    >>> genes = list(fx.features)
    >>> sets = {"first": genes[:10], "last": genes[-10:]}
    >>> smo.tl.pathway_enrichment(genes[:6], sets, background=genes)["n_genes"].to_dict()
    {'first': 6, 'last': 0}
    """
    sets = gene_sets if isinstance(gene_sets, Mapping) else read_gene_sets(gene_sets)
    return over_representation(as_list(genes), as_list(background), sets, min_size)
