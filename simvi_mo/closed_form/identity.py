"""Identity groups, and the removal of batch and depth within them.

Groups are clusters of the cells' own profiles. They say which differences are identity even when they are spatially
organised: what the surroundings predict within a group is a spatial effect.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
from scipy.cluster.vq import vq
from scipy.sparse.csgraph import connected_components
from scipy.spatial.distance import pdist, squareform

from simvi_mo._utils.arrays import (
    by_chunks,
    cross,
    demean,
    gram,
    indicator,
    level_means,
    regress,
    subsample,
    whitener,
)
from simvi_mo._utils.clustering import k_means, leiden
from simvi_mo.closed_form.components import ComponentScores, signal_weights

_CLUSTERED_CELLS = 8000
_FITTED_CELLS = 100_000
_MIN_GROUP = 10
#: Of the cells that are not drawn for clustering, this share joins them: the ones least like any common state.
_UNUSUAL_SHARE = 0.01
#: Those states, and the share of the cells that makes one common.
_N_STATES, _COMMON = 40, 0.005
#: In standard deviations. The halves of a normal cloud lie 2.7 apart, and those of a uniform one 3.5.
_MIN_SEPARATION = 3.5
#: A batch's offset is shrunk as if it had this many more cells without one.
_PRIOR_CELLS = 5


@dataclass
class Identity:
    """A linear discriminant model of the groups, which can use any subset of modalities."""

    centroids: np.ndarray
    covariance: np.ndarray
    log_share: np.ndarray
    #: Batches × components.
    offsets: np.ndarray
    #: Covariates × components, for each modality.
    slopes: list[np.ndarray]

    @classmethod
    def fit(cls, components: ComponentScores, batch: np.ndarray, resolution: float, seed: int) -> Identity:
        n_batches = int(batch.max()) + 1
        rows = subsample(np.flatnonzero(components.observed.any(1)), _FITTED_CELLS, seed)
        components, batch = components[rows], batch[rows]
        weight = signal_weights(components.variance)
        corrected = components.scores - _likely_offsets(components.scores, components.mask, batch, n_batches)[batch]
        reference = _cells_to_cluster(corrected * components.mask * weight, _reference_cells(components.observed), seed)

        for _ in range(1 if n_batches == 1 else 2):
            group = np.full(len(rows), -1)
            clusters = leiden((corrected * components.mask)[reference] * weight, resolution, seed)
            group[reference] = np.where(np.bincount(clusters)[clusters] >= _MIN_GROUP, clusters, -1)
            if (group < 0).all():
                group[reference] = 0
            identity = cls._given_groups(components, batch, n_batches, group)
            corrected = identity.corrected(components, identity.offsets[batch])
            if (group < 0).any():
                group = np.where(group < 0, identity.assign(corrected, components), group)
                identity = cls._given_groups(components, batch, n_batches, group)
                corrected = identity.corrected(components, identity.offsets[batch])
        return identity

    @classmethod
    def _given_groups(
        cls, components: ComponentScores, batch: np.ndarray, n_batches: int, group: np.ndarray
    ) -> Identity:
        n_groups = int(group.max()) + 1
        components, batch, group = components[group >= 0], batch[group >= 0], group[group >= 0]
        scores, mask, slopes = components.scores.copy(), components.mask, []
        for modality, covariates in enumerate(components.covariates):
            rows, columns = components.observed[:, modality], components.columns(modality)
            strata = cross(group[rows], batch[rows])
            slopes.append(regress(demean(covariates[rows], strata), scores[rows, columns]))
            scores[:, columns] -= covariates @ slopes[-1]
        # Alternating means, so that a batch's mix of groups is not taken for its offset.
        offsets = _likely_offsets(scores, mask, batch, n_batches)
        centroids = _masked_means(scores - offsets[batch], mask, group, n_groups)
        for _ in range(20 if n_batches > 1 else 0):
            offsets = _masked_means(scores - centroids[group], mask, batch, n_batches, _PRIOR_CELLS)
            centroids = _masked_means(scores - offsets[batch], mask, group, n_groups)
        residuals = (scores - offsets[batch] - centroids[group]) * mask / np.sqrt(np.maximum(mask.sum(0), 1))
        covariance = gram(residuals, residuals) + np.diag(np.where(mask.any(0), 0.05, 1e6))
        return cls(centroids, covariance, np.log(np.bincount(group) / len(group)), offsets, slopes)

    def overlap_sets(self) -> np.ndarray:
        """Number the sets of groups that overlap as much as slices of one continuum do."""
        distances = squareform(pdist(self.centroids @ whitener(self.covariance, 0)))
        return connected_components(distances < _MIN_SEPARATION, directed=False)[1]

    def merged(self, parent: np.ndarray) -> Identity:
        """Join the groups that have the same number in `parent`."""
        share = np.exp(self.log_share)
        total = np.bincount(parent, share)
        centroids = (indicator(parent).T @ (self.centroids * share[:, None]) / total[:, None]).astype(np.float32)
        spread = (self.centroids - centroids[parent]) * np.sqrt(share)[:, None]
        return replace(
            self, centroids=centroids, covariance=self.covariance + spread.T @ spread, log_share=np.log(total)
        )

    def corrected(self, components: ComponentScores, offsets: np.ndarray) -> np.ndarray:
        """Give scores without the given per-cell offsets and the covariates' part."""
        technical = np.hstack(
            [covariates @ slope for covariates, slope in zip(components.covariates, self.slopes, strict=True)]
        )
        return (components.scores - offsets - technical) * components.mask

    def assign(self, corrected: np.ndarray, components: ComponentScores) -> np.ndarray:
        """Give each cell's likeliest group, from the modalities that it has."""
        group = np.empty(len(corrected), np.int16)
        pattern = cross(*components.observed.T)
        for rows in (np.flatnonzero(pattern == value) for value in range(pattern.max() + 1)):
            seen = components.observed[rows[0], components.owner]
            weights = np.linalg.solve(self.covariance[np.ix_(seen, seen)], self.centroids[:, seen].T)
            bias = self.log_share - 0.5 * np.einsum("gc,cg->g", self.centroids[:, seen], weights)
            group[rows] = (corrected[rows][:, seen] @ weights + bias).argmax(1)
        return group

    def offset_of_new_batch(self, components: ComponentScores) -> np.ndarray:
        """Estimate the shift that lays a new batch's cells over the groups they resemble."""
        one_batch = np.zeros(len(components.scores), int)
        scores = self.corrected(components, np.zeros(1, np.float32))
        best, least_misfit = np.zeros_like(scores[:1]), np.inf
        # The first start suits a batch with other cell types, the second one with a large shift.
        for offset in (best, _masked_means(scores, components.mask, one_batch, 1, _PRIOR_CELLS)):
            for _ in range(5):
                residuals = scores - self.centroids[self.assign(scores - offset, components)]
                offset = _masked_means(residuals, components.mask, one_batch, 1, _PRIOR_CELLS)
            misfit = np.square((residuals - offset) * components.mask).sum()
            if misfit < least_misfit:
                best, least_misfit = offset, misfit
        return best[0]

    def remove_batch_and_depth(
        self, components: ComponentScores, batch: np.ndarray, offsets: np.ndarray
    ) -> ComponentScores:
        """Correct every cell's scores. `offsets` has a row for each value of `batch`."""
        scores = by_chunks(lambda rows: self.corrected(components[rows], offsets[batch[rows]]), len(batch))
        return replace(components, scores=scores.astype(np.float32, copy=False))

    def groups(self, corrected: ComponentScores) -> np.ndarray:
        return by_chunks(lambda rows: self.assign(corrected.scores[rows], corrected[rows]), len(corrected.scores))


def _likely_offsets(scores: np.ndarray, mask: np.ndarray, batch: np.ndarray, n_batches: int) -> np.ndarray:
    """Give the part of each batch's mean that is more likely technical than a difference in what the batch holds.

    A technical shift has no preferred direction, whereas another mix of cells moves the mean along the axes on which
    cells differ within batches.
    """
    means = _masked_means(scores, mask, batch, n_batches)
    if n_batches == 1:
        return np.zeros_like(means)
    within = (scores - means[batch]) * mask / np.sqrt(np.maximum(mask.sum(0), 1))
    variance, axes = np.linalg.eigh(gram(within, within))
    biological, technical = (variance - np.median(variance)).clip(0), np.square(means).mean() + 1e-12
    return (means @ (axes * technical / (technical + biological)) @ axes.T).astype(np.float32)


def _cells_to_cluster(points: np.ndarray, candidates: np.ndarray, seed: int) -> np.ndarray:
    """Draw cells evenly, and add the most unusual of the rest, so that a rare type has enough for a cluster."""
    drawn = subsample(candidates, _CLUSTERED_CELLS, seed)
    rest = np.setdiff1d(candidates, drawn, assume_unique=True)
    if (n_added := int(_UNUSUAL_SHARE * len(rest))) < _MIN_GROUP:
        return drawn
    centres, state = k_means(points[drawn], _N_STATES, seed, n_starts=None)
    centres = centres[np.bincount(state, minlength=_N_STATES) >= _COMMON * len(drawn)]
    misfit = by_chunks(lambda rows: vq(points[rest[rows]].astype(np.float32), centres)[1], len(rest))
    return np.union1d(drawn, rest[np.argsort(-misfit, kind="stable")[:n_added]])


def _reference_cells(observed: np.ndarray) -> np.ndarray:
    """Pick cells that share one set of modalities, so that clusters do not form by what was measured."""
    pattern = cross(*observed.T)
    sizes = np.bincount(pattern)
    n_modalities = level_means(observed.astype(np.float32), pattern).sum(1)
    return np.flatnonzero(pattern == np.argmax((sizes >= 0.25 * sizes.max()) * (n_modalities + sizes / sizes.sum())))


def _masked_means(values: np.ndarray, mask: np.ndarray, codes: np.ndarray, n_levels: int, prior: int = 0) -> np.ndarray:
    sizes = np.bincount(codes, minlength=n_levels)[:, None].astype(np.float32)
    counts = level_means(mask.astype(np.float32), codes, n_levels) * sizes
    return level_means(values * mask, codes, n_levels) * sizes / np.maximum(counts + prior, 1)
