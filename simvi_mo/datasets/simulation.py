"""Assemble a simulated study."""

import numpy as np
import pandas as pd
from anndata import AnnData
from mudata import MuData

from simvi_mo.datasets.assay import Assay, Scenario, is_treated, measure, spill
from simvi_mo.datasets.tissue import CAUSES, CELL_TYPES, REGIONS, Tissue, grow_tissue, labels
from simvi_mo.errors import InputError
from simvi_mo.io.compat import without_pulling

_MICRONS_PER_CELL = 12
_MIN_CELLS_PER_SECTION = 10


def simulate(
    n_cells: int = 3000,
    n_genes: int = 300,
    n_peaks: int = 2000,
    *,
    n_proteins: int = 20,
    strength: float = 0.5,
    seed: int = 0,
    n_sections: int = 1,
    batch_effect: float = 0.0,
    n_patients: int = 1,
    patient_effect: float = 0.25,
    condition_effect: float = 0.0,
    depth_drift: float = 0.0,
    patchy: bool = False,
    clone: bool = False,
    spill_over: float = 0.0,
    missing: float = 0.0,
    store_effects: bool | None = None,
) -> MuData:
    """Simulate a multi-omics tissue whose intrinsic and spatial causes are known.

    Six cell types are mixed differently in four concentric regions, so their markers look spatial without being so.
    A fifth of each modality's features respond to one cause each, with a slope for each cell type: a smooth ``field``
    (RNA, ATAC), closeness to a ``vessel`` and ``contact`` with macrophages (RNA, protein), and a second smooth field
    seen in ``chromatin`` alone. Every other feature keeps its expected share of a cell's counts exactly.

    Parameters
    ----------
    n_cells
        Cells in all sections together.
    n_genes, n_peaks, n_proteins
        Features of ``rna``, ``atac`` and ``protein``. With 0, that modality is left out.
    strength
        The typical log fold change per standard deviation of a cause. With 0, no feature responds to its
        surroundings; regions still differ in their mix of types.
    seed
        Fixes all draws.
    n_sections
        Sections per patient. Each has its own coordinate frame, starting at 0.
    batch_effect
        The standard deviation of each feature's log fold change between sections.
    n_patients
        Patients, who alternate between the conditions ``control`` and ``treated``.
    patient_effect
        The standard deviation between patients of log baselines and of log effect sizes.
    condition_effect
        In ``treated`` patients, the slopes of about half of the responsive features are ``1 + condition_effect``
        times as large.
    depth_drift
        The standard deviation of a smooth drift in log depth across each section.
    patchy
        Whether cell types also gather in small patches.
    clone
        Whether 7% of the first section is a clone with a profile of its own, still labelled ``epithelial``.
    spill_over
        The share of each cell's RNA counts that is misassigned to its three nearest cells.
    missing
        The share of cells left out of each modality but the first.
    store_effects
        Whether to keep ``true_effect``. By default it is kept up to 50 million values per modality.

    Returns
    -------
    A MuData of sparse float32 counts. It and each modality hold:

    ``obs["cell_type"]``, ``obs["region"]``, ``obs["section"]`` : category
        The true labels.
    ``obs["patient"]``, ``obs["condition"]`` : category
        With several patients only.
    ``obs["is_clone"]`` : bool
        With `clone` only.
    ``obsm["spatial"]`` : float, cells × 2
        Coordinates in microns.
    ``obsm["true_causes"]`` : float, cells × causes
        The causes that act on it, in standard deviations. ``uns["true_causes"]`` names them.

    The MuData also holds:

    ``obsm["true_intrinsic"]`` : float, cells × factors
        Type indicators, three programs and any clone.

    Each modality also holds:

    ``var["is_spatial"]`` : bool
        Whether the feature responds.
    ``var["true_cause"]`` : category
        The name of its cause, or ``"none"``.
    ``var["true_slope"]`` : float
        The mean over types, as a natural log fold change per standard deviation of the cause.
    ``var["differs_by_condition"]`` : bool
        With several patients only: whether `condition_effect` changes its slope.
    ``obsm["true_effect"]`` : float32, cells × the features marked is_spatial
        The change in log1p counts at typical depth, centred within cell type. Absent if no feature responds.

    Examples
    --------
    >>> tissue = smo.datasets.simulate(200, 50, n_peaks=0, n_sections=2)
    >>> {key: adata.shape for key, adata in tissue.mod.items()}
    {'rna': (200, 50), 'protein': (200, 20)}
    """
    assays = _assays(n_genes, n_peaks, n_proteins)
    if min(n_genes, n_peaks, n_proteins) < 0 or not assays:
        raise InputError("n_genes, n_peaks and n_proteins cannot be negative or all 0. Give one a positive size.")
    if min(n_sections, n_patients) < 1 or n_cells < _MIN_CELLS_PER_SECTION * n_sections * n_patients:
        raise InputError(
            f"Cannot spread {n_cells} cells over {n_patients} patients with {n_sections} sections each. "
            f"Give at least one section, and {_MIN_CELLS_PER_SECTION} cells for each."
        )
    for name, share in {"spill_over": spill_over, "missing": missing}.items():
        if not 0 <= share < 1:
            raise InputError(f"{name} is {share}, but it is a share. Give a number from 0 to below 1.")

    # Separate streams, so that one option or modality does not redraw the others.
    tissue_rng, spill_rng, missing_rng, *assay_rngs = np.random.default_rng(seed).spawn(6)
    rng_of = dict(zip(["rna", "atac", "protein"], assay_rngs, strict=True))
    tissue = grow_tissue(tissue_rng, n_cells, n_sections * n_patients, patchy=patchy, clone=clone)
    scenario = Scenario(
        patient_of_section=np.arange(n_patients).repeat(n_sections),
        strength=strength,
        batch_effect=batch_effect,
        patient_effect=patient_effect if n_patients > 1 else 0.0,
        condition_effect=condition_effect,
        depth_drift=depth_drift,
        store_effects=store_effects,
    )
    obs = _describe_cells(tissue, scenario)
    modalities: dict[str, AnnData] = {}
    for name, assay in assays.items():
        adata = measure(rng_of[name], tissue, assay, scenario)
        adata.obs = obs.copy()
        adata.obsm["spatial"] = _MICRONS_PER_CELL * tissue.xy
        if spill_over and name == "rna":
            adata.X = spill(spill_rng, adata.X, tissue.nearest, spill_over)
        if missing and modalities:
            adata = adata[missing_rng.permutation(n_cells) >= round(missing * n_cells)].copy()
        modalities[name] = adata

    with without_pulling():
        mdata = MuData(modalities)
    mdata.obs = obs
    mdata.obsm["spatial"] = _MICRONS_PER_CELL * tissue.xy
    acting = [cause for cause in CAUSES if any(cause in assay.causes for assay in assays.values())]
    mdata.obsm["true_causes"] = tissue.causes[:, [CAUSES.index(cause) for cause in acting]]
    mdata.uns["true_causes"] = acting
    mdata.obsm["true_intrinsic"] = tissue.intrinsic
    return mdata


def _assays(n_genes: int, n_peaks: int, n_proteins: int) -> dict[str, Assay]:
    per_chromosome = max(1000, n_peaks // 20)
    places = (divmod(index, per_chromosome) for index in range(n_peaks))
    peaks = [f"chr{chromosome + 1}:{1000 * rank + 200}-{1000 * rank + 700}" for chromosome, rank in places]
    genes, proteins = [f"gene{index}" for index in range(n_genes)], [f"CD{index + 1}" for index in range(n_proteins)]
    assays = {
        "rna": Assay(genes, ["field", "vessel", "contact"], 30 * len(genes) ** 0.5, inverse_dispersion=6),
        "atac": Assay(peaks, ["field", "chromatin"], 15 * len(peaks) ** 0.5, inverse_dispersion=4),
        "protein": Assay(proteins, ["vessel", "contact"], 50 * len(proteins), inverse_dispersion=10),
    }
    return {name: assay for name, assay in assays.items() if assay.features}


def _describe_cells(tissue: Tissue, scenario: Scenario) -> pd.DataFrame:
    obs = pd.DataFrame(index=[f"cell{index}" for index in range(len(tissue.xy))])
    obs["cell_type"] = labels(tissue.cell_type, CELL_TYPES)
    obs["region"] = labels(tissue.region, REGIONS)
    obs["section"] = labels(tissue.section, [f"section{index + 1}" for index in range(tissue.section.max() + 1)])
    patient = scenario.patient_of_section[tissue.section]
    if patient.any():
        obs["patient"] = labels(patient, [f"patient{index + 1}" for index in range(patient.max() + 1)])
        obs["condition"] = labels(is_treated(patient).astype(int), ["control", "treated"])
    if tissue.is_clone.any():
        obs["is_clone"] = tissue.is_clone
    return obs
