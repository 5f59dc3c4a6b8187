"""Screen for counts that segmentation gave to the wrong cell.

Spill-over raises a feature in step with what the touching cells' identities say they hold of that same feature. A
response has no reason to follow that one predictor.
"""

import numpy as np

from simvi_mo.effects.design import Design, Moments

_MIN_Z = 2.0
#: The predictor must explain this share of what the treatment does.
_MIN_SHARE = 0.2


def looks_like_spill_over(design: Design, moments: Moments, on_intrinsic: np.ndarray) -> np.ndarray:
    if not len(design.neighbour_gram):
        return np.zeros(on_intrinsic.shape[1], bool)
    noise = moments.squares.sum(0) / design.class_sizes.sum() + 1e-30
    length = np.sqrt(np.einsum("dg,dg->g", design.neighbour_gram @ on_intrinsic, on_intrinsic).clip(0) * noise)
    z = (on_intrinsic * moments.on_neighbours).sum(0) / (length + 1e-30)
    by_treatment = np.square(moments.by_class.sum(0)).sum(0) / noise - design.live.sum()
    return (z > _MIN_Z) & (z**2 > _MIN_SHARE * by_treatment)
