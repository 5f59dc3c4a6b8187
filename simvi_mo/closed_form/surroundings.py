"""The directions of a cell's surroundings that serve as its treatment.

Two kinds, neither of which reads the cell's own measurements:

- Response directions are the combinations of its neighbours' profiles that best predict how it differs from its
  group (canonical correlation). They are learned from the very cells that are later tested, so one is kept only if
  it stands well clear of the strongest that noise could produce. What overfitting remains has a known size:
  tests inflate their variance by it, and take each cell's own influence out of its treatment.
- Composition directions are the main axes of the neighbours' mix of groups. They involve no outcome at all.
"""

from __future__ import annotations

from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from scipy import sparse

from simvi_mo._utils.arrays import by_chunks, demean, fix_signs, gram, indicator, regress, subsample, whitener
from simvi_mo._utils.products import product
from simvi_mo._utils.threads import all_in_threads
from simvi_mo.closed_form.components import ComponentScores
from simvi_mo.data.graph import SHELLS, Neighbours

RINGS = list(pairwise((0, *SHELLS)))
MAX_RESPONSE, MAX_COMPOSITION = 10, 6
#: How far above the edge of the noise spectrum (Marchenko–Pastur) a response direction must be.
NOISE_MARGIN = 1.4
#: From this strength, the surroundings explain most of a direction: it is a response, not an unresolved subtype.
STRONG_RESPONSE = 0.5
_FITTED_CELLS = 60_000
#: With fewer, the rings of many components together can partly restore the cell in their middle.
_CELLS_PER_COMPONENT = 60


@dataclass
class Surroundings:
    """A linear map from ring-wise means of neighbours' messages to the treatment."""

    #: The components that messages carry, after the one-hot group.
    carried: np.ndarray
    centroids: np.ndarray
    #: Messages are clipped here, so that a pair of outlying cells cannot make a direction.
    limit: np.ndarray
    message_mean: np.ndarray
    #: Rings × message × directions, response directions first.
    weights: np.ndarray
    #: The squared canonical correlation of each response direction.
    strength: np.ndarray
    #: By how much learning each response direction can inflate a null test statistic's variance.
    inflation: np.ndarray
    #: Components × response directions: the influence of a fitted cell's own profile on its treatment.
    self_influence: np.ndarray

    @classmethod
    def fit(
        cls,
        components: ComponentScores,
        group: np.ndarray,
        strata: np.ndarray,
        centroids: np.ndarray,
        neighbours: Neighbours,
        seed: int,
    ) -> Surroundings:
        """Learn directions from what varies within `strata`: batch, library, group and label together."""
        rows = subsample(
            np.flatnonzero((neighbours.nearest[:, 0] >= 0) & components.observed.any(1)), _FITTED_CELLS, seed
        )
        sample, strata = components[rows], np.unique(strata[rows], return_inverse=True)[1]
        carried = np.sort(np.argsort(-components.variance, kind="stable")[: max(len(rows) // _CELLS_PER_COMPONENT, 8)])
        deviations = ((sample.scores - centroids[group[rows]]) * sample.mask)[:, carried]
        limit = 4 * np.sqrt(np.square(deviations).sum(0) / np.maximum(sample.mask[:, carried].sum(0), 1))
        n_groups, nothing = len(centroids), np.zeros(0)
        head = cls(carried, centroids, limit.astype(np.float32), np.zeros(1, np.float32), *[nothing] * 4)
        head.message_mean = head._messages(sample, group[rows]).mean(0)

        rings = head._rings(components, group, rows, strata, neighbours)
        own = head._messages(sample, group[rows])[:, n_groups:]
        covariates = np.hstack(sample.covariates)
        curves = indicator(group[rows]).toarray()[:, :, None] * np.hstack([covariates, covariates**2])[:, None]
        nuisance = np.hstack([curves.reshape(len(rows), -1), covariates**3, sample.observed], dtype=np.float32)
        nuisance = demean(nuisance, strata)
        own = demean(own, strata) * sample.mask[:, carried]
        own, rings = (x - product(nuisance, regress(nuisance, x)) for x in (own, demean(rings, strata)))

        degrees = max(len(rows) - strata.max() - nuisance.shape[1], 1)
        ring_covariance = gram(rings, rings) / degrees
        response, head.strength, head.inflation, head.self_influence = _response_directions(
            rings, own, ring_covariance, degrees
        )
        composition = _composition_directions(ring_covariance, n_groups, response)
        head.weights = np.hstack([response, composition]).reshape(len(RINGS), len(head.message_mean), -1).astype("f")
        return head

    def treatment(self, components: ComponentScores, group: np.ndarray, neighbours: Neighbours) -> np.ndarray:
        """Give cells × directions; zeros for a cell without neighbours."""
        weights, n_cells = np.hstack(list(self.weights)), len(group)
        sent = by_chunks(lambda rows: product(self._messages(components[rows], group[rows]), weights), n_cells)
        by_ring = [np.ascontiguousarray(each) for each in np.hsplit(sent, len(RINGS))]

        def received(rows: np.ndarray) -> np.ndarray:
            means = (neighbours.mean_operator(rows, *ring) for ring in RINGS)
            return np.sum([product(mean, each) for mean, each in zip(means, by_ring, strict=True)], 0)

        return neighbours.by_place(received)

    def overfit(self, components: ComponentScores, group: np.ndarray, n_cells: int) -> np.ndarray:
        """Give the part of each cell's response directions that leaving it out of a `fit` to `n_cells` would remove."""
        self_influence = self.self_influence.astype(np.float32) * min(_FITTED_CELLS / n_cells, 1)
        own = slice(len(self.centroids), None)
        return by_chunks(
            lambda rows: self._messages(components[rows], group[rows])[:, own] @ self_influence, len(group)
        )

    def _messages(self, components: ComponentScores, group: np.ndarray) -> np.ndarray:
        deviations = ((components.scores - self.centroids[group]) * components.mask)[:, self.carried]
        messages = np.hstack(
            [indicator(group, len(self.centroids)).toarray(), deviations.clip(-self.limit, self.limit)]
        )
        return (messages - self.message_mean) * components.observed.any(1, keepdims=True)

    def _rings(
        self,
        components: ComponentScores,
        group: np.ndarray,
        rows: np.ndarray,
        strata: np.ndarray,
        neighbours: Neighbours,
    ) -> np.ndarray:
        """Give the mean message in each ring of the cells `rows`."""
        messages = by_chunks(lambda part: self._messages(components[part], group[part]), len(group))

        def of_ring(ring: tuple[int, int]) -> np.ndarray:
            mean = neighbours.mean_operator(rows, *ring)
            return product(mean, messages) + _mirror(mean[:, rows], strata) * messages[rows]

        return np.hstack(all_in_threads(of_ring, RINGS[::-1])[::-1])


def _mirror(mean: sparse.csr_matrix, strata: np.ndarray) -> np.ndarray:
    """Give each cell's mean weight in the rings of its stratum's other cells.

    Centring a ring within the stratum subtracts that much of the cell's own message, so that in a small section the
    neighbours would seem to be the cell's opposite. Adding it back leaves them independent.
    """
    pairs = mean.tocoo()
    total = np.bincount(pairs.col, pairs.data * (strata[pairs.row] == strata[pairs.col]), len(strata))
    return (total / np.maximum(np.bincount(strata)[strata] - 1, 1)).astype(np.float32)[:, None]


def _response_directions(
    rings: np.ndarray, own: np.ndarray, ring_covariance: np.ndarray, degrees: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    # Where neighbours are noisy, as at low depth, the cell is too. Unweighted, such places would pass for signal.
    white = whitener(ring_covariance).astype(np.float32)
    leverage = by_chunks(lambda rows: np.square(product(rings[rows], white)).sum(1), len(rings))
    weight = np.sqrt(np.minimum(np.median(leverage) / (leverage + 1e-12), 1))[:, None]
    rings, own = rings * weight, own * weight
    ring_axes, own_axes = whitener(gram(rings, rings) / degrees), whitener(gram(own, own) / degrees, 1e-4)
    shared = gram(own, rings)
    products = own_axes.T @ shared @ ring_axes / degrees
    _, correlation, right = np.linalg.svd(products, full_matrices=False)
    q, p = products.shape
    # The added terms cover the edge's own fluctuation when there are few dimensions.
    edge = (np.sqrt(p) + np.sqrt(q) + 1) ** 2
    # The margin grows as the cells per component fall to their least.
    edge *= NOISE_MARGIN + 0.25 * min(_CELLS_PER_COMPONENT * q / degrees, 1) ** 2
    n_real = min(int((degrees * correlation**2 > edge).sum()), MAX_RESPONSE)
    strength, directions = correlation[:n_real] ** 2, ring_axes @ right[:n_real].T
    directions = fix_signs(directions / np.sqrt((ring_covariance @ directions * directions).sum(0)))
    own_side = own_axes @ own_axes.T @ shared @ directions / (degrees * strength)
    return directions, strength, 1 + p / (degrees * strength - p - q), own_side * p / degrees


def _composition_directions(ring_covariance: np.ndarray, n_groups: int, response: np.ndarray) -> np.ndarray:
    is_share = np.arange(len(ring_covariance)) % (len(ring_covariance) // len(RINGS)) < n_groups
    ring = np.arange(len(ring_covariance)) // (len(ring_covariance) // len(RINGS))
    # Wider rings vary less by chance; the weights put every ring's chance variation on a par.
    weight = np.array([(stop - start) ** 0.5 for start, stop in RINGS])[ring] * is_share
    axes = whitener(ring_covariance * np.outer(weight, weight), 1e-4) * weight[:, None]
    if axes.shape[1] + response.shape[1] == 0:
        # One group and no response: test the leading components of the nearest ring.
        return whitener(ring_covariance * np.outer(ring == 0, ring == 0))[:, :MAX_COMPOSITION]
    # Each keeps its spread relative to the first, so that archetypes follow the main differences in composition.
    spread = 1 / np.linalg.norm(axes[is_share] / weight[is_share, None], axis=0)
    return (axes * spread / spread.max(initial=1e-12))[:, :MAX_COMPOSITION]
