"""The sums of `by_sample`, in a file for each bundle of sections, and their total. They are too large for memory."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from pathlib import Path

import h5py
import numpy as np
import pandas as pd

from simvi_mo._utils.arrays import chunks
from simvi_mo._utils.files import atomic_write
from simvi_mo.effects.by_sample import ComparedRows, SampleEffects, SampleProducts, SampleSums
from simvi_mo.effects.problem import Problem

_BY_FEATURE = ("scores", "information", "along", "squares", "counts")
#: The scores of all samples, types and drivers that are added up at once: 200 MB, with their information.
_VALUES_AT_ONCE = 25_000_000


def write_sample_sums(problem: Problem, sample_of: np.ndarray, seed: int, path: Path) -> None:
    """`sample_of` numbers the samples of the whole cohort. The outcome must be on one scale in all files."""
    samples = np.unique(sample_of[sample_of >= 0])
    sums = SampleSums(problem, np.where(sample_of >= 0, np.searchsorted(samples, sample_of), -1), seed)
    features = problem.outcome.features
    with atomic_write(path) as partial, partial.open("w+b") as stream, h5py.File(stream, "w") as file:
        header = {
            "features": list(features),
            "samples": samples.tolist(),
            "drivers": problem.driver_names,
            "of_exposures": bool(problem.exposures),
            "types": {name: own.ranges.tolist() for name, own in sums.types.items()},
        }
        file["header"] = json.dumps(header)
        for columns, by_type in sums.map(list):
            for at, own in enumerate(by_type):
                if not columns.start:
                    file[f"{at}/grams"], file[f"{at}/sizes"] = own.grams, own.sizes
                for name in _BY_FEATURE:
                    values = np.moveaxis(getattr(own, name), -1, 0)
                    file.require_dataset(f"{at}/{name}", (len(features), *values.shape[1:]), "f")[columns] = values


def added_sample_effects(paths: Sequence[Path], features: pd.Index, n_samples: int) -> Iterator[SampleEffects]:
    """Yield blocks of `features`, as `sample_effects` would on all these sections together."""
    files = [_SumsFile(path, features) for path in paths]
    drivers = pd.Index(dict.fromkeys(name for file in files for name in file.drivers))
    ranges = _common_ranges(files, drivers)
    met = {name: np.flatnonzero(own.any(1)) for name, own in ranges.items()}
    grams = np.sum([own.sum(0) for file in files for own in file.grams.values()], 0)
    rows = ComparedRows(met, list(drivers), grams, of_exposures=files[0].of_exposures)
    per_feature = n_samples * sum(own.size + len(grams) for own in ranges.values())
    for block in chunks(len(features), _VALUES_AT_ONCE // per_feature + 1):
        shape = (n_samples, *next(iter(ranges.values())).shape, block.stop - block.start)
        totals = {name: SampleProducts.zeros(shape, len(grams)) for name in ranges}
        for file in files:
            file.add_to(totals, block, drivers, ranges)
        yield rows.estimate(totals.values())


class _SumsFile:
    def __init__(self, path: Path, features: pd.Index) -> None:
        self._path = path
        with h5py.File(path, "r", locking=False) as file:
            header = json.loads(file["header"][()])
            self.grams, self.sizes = (
                {name: file[f"{at}/{part}"][()] for at, name in enumerate(header["types"])}
                for part in ("grams", "sizes")
            )
        self.drivers, self.of_exposures, self._samples = header["drivers"], header["of_exposures"], header["samples"]
        self.ranges = {name: np.array(own) for name, own in header["types"].items()}
        self._columns = features.get_indexer(header["features"])

    def add_to(
        self, totals: dict[str, SampleProducts], block: slice, drivers: pd.Index, ranges: dict[str, np.ndarray]
    ) -> None:
        own = np.flatnonzero((self._columns >= block.start) & (self._columns < block.stop))
        if not len(own):
            return
        samples, numbers, columns = self._samples, drivers.get_indexer(self.drivers), self._columns[own] - block.start
        with h5py.File(self._path, "r", locking=False) as file:
            for at, (name, own_range) in enumerate(self.ranges.items()):
                total, common = totals[name], ranges[name][numbers]
                # Each file's terms rise by 1 over its own range, which may differ with the condition.
                factor = (own_range / np.where(common > 0, common, np.inf))[:, :, None]
                factors = {"scores": factor, "information": factor**2}
                for part in _BY_FEATURE:
                    values = np.moveaxis(file[f"{at}/{part}"][own[0] : own[-1] + 1][own - own[0]], 0, -1)
                    middle = [numbers, range(factor.shape[1])] if part in factors else map(range, values.shape[1:-1])
                    getattr(total, part)[np.ix_(samples, *middle, columns)] += values * factors.get(part, 1)
                total.grams[samples] += self.grams[name]
                total.sizes[samples] += self.sizes[name]


def _common_ranges(files: list[_SumsFile], drivers: pd.Index) -> dict[str, np.ndarray]:
    """Give each type's drivers × forms: the mean of the files' ranges, by their cells."""
    sums: dict[str, np.ndarray] = {}
    for file in files:
        for name, own in file.ranges.items():
            total = sums.setdefault(name, np.zeros((2, len(drivers), own.shape[1])))
            total[:, drivers.get_indexer(file.drivers)] += file.sizes[name].sum() * np.stack([own, own > 0])
    return {name: weighted / weights.clip(1) for name, (weighted, weights) in sums.items()}
