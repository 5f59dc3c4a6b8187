"""The axes that best tell fine cell states apart, which the two embeddings together must be able to restore.

A count likelihood alone spends the embedding on the noise of highly expressed features.
"""

import warnings

import numpy as np
from scipy.cluster.vq import kmeans2

from simvi_mo.arrays import chunks, demean, gram, regress, subsample, whitener
from simvi_mo.linear.profiles import Profiles, signal_weights

N_AXES = 18
_FITTED_CELLS, _MAX_STATES, _CELLS_PER_STATE = 20_000, 60, 50


def anchor_of(
    profiles: Profiles,
    typical: np.ndarray,
    group: np.ndarray,
    strong_response: np.ndarray,
    variance: np.ndarray,
    seed: int,
) -> np.ndarray:
    """Give cells × axes. `typical` is each group's profile, which stands in for a missing modality."""

    def completed(rows: slice | np.ndarray) -> np.ndarray:
        return np.where(profiles[rows].mask, profiles.scores[rows], typical[group[rows]])

    rows = subsample(np.flatnonzero(profiles.observed.any(1)), _FITTED_CELLS, seed)
    scores, response = completed(rows), strong_response[rows]
    # States must not form along what the surroundings plainly cause.
    points = (scores - response @ regress(response, scores)) * signal_weights(variance)
    n_states = int(np.clip(len(rows) // _CELLS_PER_STATE, 2, _MAX_STATES))
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # an empty cluster does no harm
        state = kmeans2(points, n_states, 25, minit="points", seed=seed)[1]
    within, centred = demean(scores, state), scores - scores.mean(0)
    white = whitener(gram(within, within) / len(rows) + 0.05 * np.eye(scores.shape[1]))
    axes = white @ np.linalg.eigh(white.T @ gram(centred, centred) @ white)[1][:, ::-1][:, :N_AXES]
    return np.vstack([completed(part) @ axes.astype(np.float32) for part in chunks(len(group))])
