"""Draw one modality's counts from a simulated tissue."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse

from simvi_mo.datasets.tissue import CAUSES, CELL_TYPES, N_PROGRAMS, Tissue, labels

_CHUNK_ENTRIES = 1_000_000
_MAX_STORED_EFFECTS = 50_000_000


@dataclass(frozen=True)
class Assay:
    """What is measured, how deeply, and which causes act on it."""

    features: list[str]
    causes: list[str]
    depth: float
    inverse_dispersion: float


@dataclass(frozen=True)
class Scenario:
    """The size of the spatial effects and of the confounders."""

    patient_of_section: np.ndarray
    strength: float
    batch_effect: float
    patient_effect: float
    condition_effect: float
    depth_drift: float
    store_effects: bool | None


def is_treated(patient: np.ndarray) -> np.ndarray:
    return patient % 2 == 1


def measure(rng: np.random.Generator, tissue: Tissue, assay: Assay, scenario: Scenario) -> AnnData:
    """Draw counts in which a fifth of the features respond to the surroundings.

    Responsive features come in pairs: a cause moves counts from one member to the other. A cell's expected total
    therefore stays the same, and no feature outside the pair feels it.
    """
    n_cells, n_features = len(tissue.xy), len(assay.features)
    baseline = rng.normal(0, 0.8, n_features)
    intrinsic = tissue.intrinsic
    loadings = _intrinsic_loadings(rng, n_features)[: intrinsic.shape[1]]
    by_section = (baseline + _section_shifts(rng, n_features, scenario)).astype(np.float32)
    rising, falling = _pair_up(rng, baseline)
    cause = np.resize([CAUSES.index(name) for name in assay.causes], len(rising))
    slope = scenario.strength * _slopes_by_type(rng, len(rising))
    # Whole rounds of causes, so that the condition touches each of them.
    differs = np.arange(len(rising)) // len(assay.causes) % 2 == 0
    gain = _section_gains(rng, differs, scenario)
    depth = assay.depth * np.exp(rng.normal(0, 0.3, n_cells) + scenario.depth_drift * tissue.drift).astype(np.float32)

    responsive = np.concatenate([rising, falling])
    store = (
        n_cells * len(responsive) <= _MAX_STORED_EFFECTS if scenario.store_effects is None else scenario.store_effects
    )
    counts, effects = [], []
    step = max(1, _CHUNK_ENTRIES // n_features)
    for rows in (slice(start, start + step) for start in range(0, n_cells, step)):
        share = np.exp(by_section[tissue.section[rows]] + intrinsic[rows] @ loadings)
        share /= share.sum(1, keepdims=True)
        before = share[:, responsive]
        tilt = np.exp(slope[tissue.cell_type[rows]] * gain[tissue.section[rows]] * tissue.causes[rows][:, cause])
        up, down = np.hsplit(before, 2)
        after = np.hstack([up * tilt, down / tilt]) * np.tile((up + down) / (up * tilt + down / tilt), 2)
        share[:, responsive] = after
        counts.append(_negative_binomial(rng, share * depth[rows, None], assay.inverse_dispersion))
        if store:
            effects.append(np.log1p(assay.depth * after) - np.log1p(assay.depth * before))

    var = pd.DataFrame(index=assay.features)
    active = scenario.strength != 0
    var["is_spatial"] = _by_feature(n_features, responsive, np.full(len(responsive), active))
    var["true_cause"] = labels(_by_feature(n_features, responsive, np.tile(cause + 1, 2) * active), ["none", *CAUSES])
    var["true_slope"] = _by_feature(n_features, responsive, np.concatenate([slope.mean(0), -slope.mean(0)]))
    if scenario.patient_of_section.any():
        differing = np.tile(differs, 2) & (active and scenario.condition_effect != 0)
        var["differs_by_condition"] = _by_feature(n_features, responsive, differing)
    adata = AnnData(sparse.vstack(counts, format="csr"), var=var)
    adata.obsm["true_causes"] = tissue.causes[:, [CAUSES.index(name) for name in assay.causes]]
    adata.uns["true_causes"] = list(assay.causes)
    if store and active and len(responsive):
        effect = pd.DataFrame(np.vstack(effects)[:, responsive.argsort()])
        adata.obsm["true_effect"] = np.array(effect - effect.groupby(tissue.cell_type).transform("mean"), np.float32)
    return adata


def spill(rng: np.random.Generator, counts: sparse.csr_matrix, nearest: np.ndarray, share: float) -> sparse.csr_matrix:
    """Hand each count, with probability `share`, to one of its cell's `nearest` cells."""
    n_cells, n_receivers = nearest.shape
    kept, received = counts.copy(), sparse.csr_matrix(counts.shape, dtype=np.float32)
    for rank, receiver in enumerate(nearest.T):
        moved = kept.copy()
        moved.data[:] = rng.binomial(kept.data.astype(np.int32), share / (n_receivers - rank * share))
        kept.data -= moved.data
        moved.eliminate_zeros()
        route = sparse.csr_matrix((np.ones(n_cells, np.float32), (receiver, np.arange(n_cells))), (n_cells, n_cells))
        received += route @ moved
    return (kept + received).sorted_indices()


def _intrinsic_loadings(rng: np.random.Generator, n_features: int) -> np.ndarray:
    """Give log fold changes: a row for each type, then for each program, then for the clone."""
    n_types = len(CELL_TYPES)
    marked_type = rng.permutation(n_features) % (2 * n_types)  # half of the features mark no type
    markers = (marked_type == np.arange(n_types)[:, None]) * rng.uniform(1.2, 2.4, n_features)
    types = markers + rng.normal(0, 0.25, markers.shape)
    programs = rng.normal(0, 0.35, (N_PROGRAMS, n_features)) * (rng.random((N_PROGRAMS, n_features)) < 0.3)
    clone = rng.choice([-1.5, 0, 1.5], n_features, p=[0.1, 0.8, 0.1])
    return np.vstack([types, programs, clone]).astype(np.float32)


def _section_shifts(rng: np.random.Generator, n_features: int, scenario: Scenario) -> np.ndarray:
    patient = scenario.patient_of_section
    by_batch, by_patient = rng.normal(size=(2, len(patient), n_features))
    return scenario.batch_effect * by_batch + scenario.patient_effect * by_patient[patient]


def _section_gains(rng: np.random.Generator, differs: np.ndarray, scenario: Scenario) -> np.ndarray:
    """Give sections × pairs of factors on the slopes."""
    patient = scenario.patient_of_section
    sensitivity = rng.normal(size=(len(patient), 1)) + rng.normal(size=(len(patient), len(differs)))
    by_condition = 1 + scenario.condition_effect * np.outer(is_treated(patient), differs)
    return (np.exp(scenario.patient_effect * sensitivity[patient] / np.sqrt(2)) * by_condition).astype(np.float32)


def _pair_up(rng: np.random.Generator, baseline: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Pair features of like abundance, so that both members change by a like factor."""
    n_pairs = min(max(1, len(baseline) // 10), len(baseline) // 2)
    chosen = rng.choice(len(baseline), 2 * n_pairs, replace=False)
    pairs = rng.permutation(rng.permuted(chosen[baseline[chosen].argsort()].reshape(-1, 2), axis=1))
    return pairs[:, 0], pairs[:, 1]


def _slopes_by_type(rng: np.random.Generator, n_pairs: int) -> np.ndarray:
    """Every type has its own slope, and in a third of the pairs half of the types do not respond at all."""
    n_types = len(CELL_TYPES)
    deaf = (rng.random((n_types, n_pairs)).argsort(0) < n_types // 2) & (rng.random(n_pairs) < 1 / 3)
    return (rng.uniform(0.7, 1.3, n_pairs) * rng.uniform(0.6, 1.4, (n_types, n_pairs)) * ~deaf).astype(np.float32)


def _negative_binomial(rng: np.random.Generator, mean: np.ndarray, theta: float) -> sparse.csr_matrix:
    """Draw exact counts while spending little on zeros.

    A negative binomial count is a Poisson process of logarithmic bursts. One exponential draw tells whether a first
    burst arrives in time, and the time left over gives another negative binomial.
    """
    bursts = np.float32(theta) * np.log1p(mean.ravel() / np.float32(theta))
    first = rng.standard_exponential(bursts.size, np.float32)
    entries = np.flatnonzero(first < bursts)
    scale = mean.ravel()[entries].astype(np.float64) / theta
    later = rng.poisson(rng.standard_gamma(theta * (1 - first[entries] / bursts[entries])) * scale)
    values = (rng.logseries(scale / (1 + scale)) + later).astype(np.float32)
    row_starts = np.searchsorted(entries, np.arange(len(mean) + 1) * mean.shape[1])
    return sparse.csr_matrix((values, entries % mean.shape[1], row_starts), mean.shape)


def _by_feature(n_features: int, responsive: np.ndarray, values: np.ndarray) -> np.ndarray:
    column = np.zeros(n_features, values.dtype)
    column[responsive] = values
    return column
