"""Undo the split of one cell type by a strong response to its surroundings."""

from itertools import combinations

import numpy as np
from scipy.sparse.csgraph import connected_components

from simvi_mo._utils.arrays import gram, level_means, pseudo_inverse

#: Two groups are one if less than this share of their squared distance is left once the response is allowed for.
_MAX_UNEXPLAINED = 0.3


def groups_to_merge(scores: np.ndarray, treatment: np.ndarray, group: np.ndarray, continuum: np.ndarray) -> np.ndarray:
    """Give each group's new number.

    Two groups are joined when their different surroundings, times the slopes seen within them, explain how they differ.
    A clone or a layer's own cell type differs in ways that no slope within it predicts. Slopes are too noisy in small
    groups, so groups of one `continuum`, which overlap, are also joined if their surroundings differ by more than a
    standard deviation.
    """
    n_groups = len(continuum)
    profiles, surroundings = level_means(scores, group, n_groups), level_means(treatment, group, n_groups)
    centred = [treatment[group == code] - surroundings[code] for code in range(n_groups)]
    grams = [gram(own, own) for own in centred]
    products = [gram(own, scores[group == code]) for code, own in enumerate(centred)]
    joined = np.zeros((n_groups, n_groups), bool)
    for a, b in combinations(np.unique(group), 2):
        slopes = pseudo_inverse(grams[a] + grams[b]) @ (products[a] + products[b])
        difference = profiles[a] - profiles[b]
        step = surroundings[a] - surroundings[b]
        left = difference - step @ slopes
        explained = left @ left < _MAX_UNEXPLAINED * (difference @ difference)
        joined[a, b] = explained or (continuum[a] == continuum[b] and step @ step > 1)
    return connected_components(joined, directed=False)[1]
