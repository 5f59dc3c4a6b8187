"""What the engine knows about each cell."""

from __future__ import annotations

from dataclasses import dataclass, fields, replace

import numpy as np

from simvi_mo._utils.arrays import cross

#: Chernozhukov et al. (2018) advise four or five.
N_FOLDS = 5
#: The most subgroups with slopes of their own, and the cells that one needs for them.
_MAX_CLASSES, _MIN_CLASS = 40, 50
_CELLS_PER_BLOCK, _MIN_BLOCKS, _MAX_BLOCKS = 100, 32, 128


@dataclass
class Predictors:
    """Arrays with a row per cell."""

    intrinsic: np.ndarray
    treatment: np.ndarray
    #: Adjusted for linearly.
    covariates: np.ndarray
    #: Adjusted for by a curve within each class, as depth must be.
    technical: np.ndarray
    #: Cells are only compared within a stratum.
    strata: np.ndarray
    #: Subgroups with their own slopes on the treatment: types or identity groups, split by any other labels.
    classes: np.ndarray
    #: Cells with close numbers lie together.
    tile: np.ndarray
    fold: np.ndarray

    def __len__(self) -> int:
        return len(self.strata)

    def __getitem__(self, rows: np.ndarray | slice) -> Predictors:
        return replace(self, **{field.name: getattr(self, field.name)[rows] for field in fields(self)})

    def as_one_class(self) -> Predictors:
        """Give these cells one curve of depth, on their own scale."""
        return replace(self, technical=standardise(self.technical), classes=np.zeros(len(self), int))

    def blocks(self) -> np.ndarray:
        """Join consecutive tiles into the blocks by which errors are clustered."""
        tile = cross(self.tile)
        sizes = np.bincount(tile)
        n_blocks = np.clip(len(self) // _CELLS_PER_BLOCK, _MIN_BLOCKS, _MAX_BLOCKS)
        return cross(((2 * sizes.cumsum() - sizes) * n_blocks // (2 * len(self)))[tile])


def assign_folds(strata: np.ndarray, seed: int) -> np.ndarray:
    """Deal each stratum's cells out to the folds."""
    fold = np.empty(len(strata), np.int8)
    fold[np.lexsort((np.random.default_rng(seed).random(len(strata)), strata))] = np.arange(len(strata)) % N_FOLDS
    return fold


def merge_into_classes(group: np.ndarray, *labels: np.ndarray) -> np.ndarray:
    """Split groups by labels. A part too small for its own slopes joins its group's largest, or a common rest."""
    parts = cross(group, *labels)
    sizes = np.bincount(parts)
    smallest = max(_MIN_CLASS, np.sort(sizes)[-_MAX_CLASSES] + 1 if len(sizes) > _MAX_CLASSES else 0)
    group_of = np.empty(len(sizes), int)
    group_of[parts] = cross(group)
    by_size = np.argsort(sizes, kind="stable")
    largest = np.empty(group_of.max() + 1, int)
    largest[group_of[by_size]] = by_size
    merged = np.where(sizes >= smallest, np.arange(len(sizes)), largest[group_of])[parts]
    return cross(np.where(np.bincount(merged)[merged] >= min(smallest, _MIN_CLASS), merged, -1))


def standardise(values: np.ndarray, mark_gaps: bool = True) -> np.ndarray:
    """Scale columns, and replace gaps by the mean and a column that marks them."""
    gaps = ~np.isfinite(values)
    count = np.maximum((~gaps).sum(0), 1)
    centred = np.where(gaps, 0, values - np.where(gaps, 0, values).sum(0, np.float64) / count)
    spread = np.sqrt(np.square(centred).sum(0) / count)
    varies = spread > 1e-7 * np.abs(np.where(gaps, 0, values)).max(0, initial=0)
    return np.hstack([centred[:, varies] / spread[varies], gaps[:, gaps.any(0) & mark_gaps]], dtype=np.float32)
