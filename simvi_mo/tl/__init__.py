"""Tools that lead from spatial effects to biology."""

from simvi_mo.regulatory.matches import MotifMatches
from simvi_mo.regulatory.motifs import Motif
from simvi_mo.tl.clusters import Profiles, effect_profiles, states
from simvi_mo.tl.comparison import compare
from simvi_mo.tl.control import shuffled_control
from simvi_mo.tl.counterfactuals import counterfactual
from simvi_mo.tl.description import describe
from simvi_mo.tl.genes import pathway_enrichment, peak_genes
from simvi_mo.tl.ligands import ligand_receptor_correlation, ligand_receptor_strength
from simvi_mo.tl.markers import differential
from simvi_mo.tl.motifs import load_motifs, motif_counts, motif_deviations, motif_enrichment, scan_motifs
from simvi_mo.tl.niches import full_embedding, niches
from simvi_mo.tl.spill_over import corrected_counts
from simvi_mo.tl.surroundings import distance_to, neighbour_mean
from simvi_mo.tl.workflow import Regulation, regulatory_workflow

__all__ = [
    "Motif", "MotifMatches", "Profiles", "Regulation", "compare", "corrected_counts", "counterfactual", "describe",
    "differential", "distance_to", "effect_profiles", "full_embedding", "ligand_receptor_correlation",
    "ligand_receptor_strength", "load_motifs", "motif_counts", "motif_deviations", "motif_enrichment", "neighbour_mean",
    "niches", "pathway_enrichment", "peak_genes", "regulatory_workflow", "scan_motifs", "shuffled_control", "states",
]  # fmt: skip
