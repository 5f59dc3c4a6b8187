"""The axes that best tell fine cell states apart, which the two embeddings together must be able to restore.

A count likelihood alone spends the embedding on the noise of highly expressed features.
"""

import numpy as np

from simvi_mo._utils.arrays import by_chunks, demean, fix_signs, gram, regress, subsample, whitener
from simvi_mo._utils.clustering import k_means
from simvi_mo.closed_form.components import ComponentScores, signal_weights

_FITTED_CELLS, _MAX_STATES, _CELLS_PER_STATE = 10_000, 40, 50
#: Added to the variance within states, in units of noise, so that no axis is stretched for being quiet by chance.
_RIDGE = 0.3
#: Each axis is weighed by this power of the share of its variance that lies between states. The last axes are mostly
#: noise and weak responses, which blur cell types and leak.
_EMPHASIS = 0.35


def anchor_of(
    components: ComponentScores,
    typical: np.ndarray,
    group: np.ndarray,
    strong_response: np.ndarray,
    n_axes: int,
    seed: int,
) -> np.ndarray:
    """Give cells × axes. `typical` is each group's profile, which stands in for a missing modality."""

    def completed(rows: slice | np.ndarray) -> np.ndarray:
        return components[rows].completed(typical[group[rows]])

    rows = subsample(np.flatnonzero(components.observed.any(1)), _FITTED_CELLS, seed)
    scores, response = completed(rows), strong_response[rows]
    # States must not form along what the surroundings plainly cause.
    unaffected, centred = scores - response @ regress(response, scores), scores - scores.mean(0)
    n_states = int(np.clip(len(rows) // _CELLS_PER_STATE, 2, _MAX_STATES))
    axes = np.diag(signal_weights(components.variance))
    for _ in range(2):
        within = demean(scores, k_means(unaffected @ axes, n_states, seed, n_starts=None).labels)
        white = whitener(gram(within, within) / len(rows) + _RIDGE * np.eye(scores.shape[1]))
        axes = fix_signs(white @ np.linalg.eigh(white.T @ gram(centred, centred) @ white)[1][:, ::-1][:, :n_axes])
    between = 1 - (within @ axes).var(0) / ((centred @ axes).var(0) + 1e-12)
    axes *= np.sqrt(1 + _RIDGE) * between.clip(0.05) ** _EMPHASIS
    return by_chunks(lambda part: completed(part) @ axes.astype(np.float32), len(group))
