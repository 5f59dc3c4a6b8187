"""What the tables need of one estimation, and how those of separate sections add up. See docs/cohorts.md."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy import special

from simvi_mo.effects.drivers import Drivers

#: As in one estimation, p-values stop short of underflow.
_LEAST_P = 1e-300
_ADDED = ("n_cells", "n_detected", "effect_squares", "residual_squares", "beyond_identity")


@dataclass(frozen=True, eq=False)
class EffectSums:
    """Features are on the last axis."""

    features: pd.Index
    types: pd.Index
    #: The names of the numbers in ``by_type["spill_source"]``.
    senders: np.ndarray
    #: ``pooled``, the p-value of one slope for all types; the ``mean``, and the ``total`` sum of squares about it.
    by_feature: dict[str, np.ndarray]
    by_type: dict[str, np.ndarray]
    drivers: Drivers
    #: The part of the drivers' errors that allows for a wrong model of spill-over, which more cells do not lessen.
    shared_error: np.ndarray


def add_up(read: Callable[[], Iterable[EffectSums]]) -> EffectSums:
    """Join estimations on different cells, by the names of features and types. Each call of `read` yields them."""
    features = pd.Index(list(dict.fromkeys(name for part in read() for name in part.features)))
    names = _Names(features, read())
    by_type, by_feature, by_pair = _TypeTotals(names), _FeatureTotals(names), _DriverTotals(names)
    for part in read():
        for totals in (by_type, by_feature, by_pair):
            totals.add(part)
    types, senders = pd.Index(list(names.types), dtype=object), np.array(list(names.senders), object)
    return EffectSums(features, types, senders, by_feature.result(), by_type.result(), *by_pair.result())


class _Names:
    """Numbers all that any part has, and finds the most cells in which one part detects each feature."""

    def __init__(self, features: pd.Index, parts: Iterable[EffectSums]) -> None:
        self.features, self.n_forms, self.of_exposures = features, 0, False
        self.types: dict[str, int] = {}
        self.senders: dict[str, int] = {}
        self.drivers: dict[str, int] = {}
        self.pairs: dict[tuple[int, int], int] = {}
        most: dict[int, np.ndarray] = {}
        for part in parts:
            _numbers(self.senders, part.senders)
            columns = self.columns(part)
            for code, detected in zip(_numbers(self.types, part.types), part.by_type["n_detected"], strict=True):
                own = most.setdefault(code, np.ones(len(features)))
                own[columns] = np.maximum(own[columns], detected)
            self.pair_rows(part)
            self.n_forms = max(self.n_forms, part.drivers.low.shape[1])
            self.of_exposures = part.drivers.exposures is not None
        self.most_detected = np.stack([most[code] for code in range(len(most))])

    def columns(self, part: EffectSums) -> np.ndarray:
        return self.features.get_indexer(part.features)

    def pair_rows(self, part: EffectSums) -> np.ndarray:
        types, drivers = _numbers(self.types, part.types), _numbers(self.drivers, part.drivers.names)
        return _numbers(self.pairs, zip(types[part.drivers.cell_type], drivers[part.drivers.driver], strict=True))


def _numbers(known: dict, names: Iterable) -> np.ndarray:
    return np.array([known.setdefault(name, len(known)) for name in names], int)


class _PValues:
    """Lancaster's (1961) sum of gamma quantiles. It is Fisher's where parts are equal, and exact for any weights."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        self._statistic, self._shape = np.zeros((2, *shape))

    def add(self, where: object, pvalues: np.ndarray, relative_size: np.ndarray) -> None:
        tested, shape = np.isfinite(pvalues), np.sqrt(relative_size.clip(1e-6))
        self._statistic[where] += np.where(tested, special.gammainccinv(shape, pvalues.clip(_LEAST_P, 1)), 0)  # type: ignore[index]
        self._shape[where] += shape * tested  # type: ignore[index]

    def result(self) -> np.ndarray:
        return special.gammaincc(np.where(self._shape > 0, self._shape, np.nan), self._statistic).clip(_LEAST_P)


class _TypeTotals:
    def __init__(self, names: _Names) -> None:
        self._names, shape = names, names.most_detected.shape
        self._tests = {name: _PValues(shape) for name in ("pval", "uncorrected", "within_subtypes")}
        self._sums = {name: np.zeros(shape) for name in (*_ADDED, "spilled", "senders", "by_identity", "doubted")}
        self._most_spilled, self._source = np.zeros(shape), np.full(shape, -1)
        self._tested, self._note = np.zeros(shape, bool), np.ones(shape, np.int8)

    def add(self, part: EffectSums) -> None:
        names, own = self._names, part.by_type
        where = np.ix_(_numbers(names.types, part.types), names.columns(part))
        doubted, squares = own["within_subtypes"] > 0, own["effect_squares"]
        tests = own | {"within_subtypes": np.where(doubted, own["within_subtypes"], own["pval"])}
        for name, test in self._tests.items():
            test.add(where, tests[name], own["n_detected"] / names.most_detected[where])
        spilled = np.nan_to_num(own["spill_share"]) * own["n_cells"]
        added = {name: own[name] for name in _ADDED} | {
            "spilled": spilled,
            "senders": own["n_cells"] * np.isfinite(own["spill_share"]),
            "by_identity": np.nan_to_num(own["identity_share"]) * squares,
            "doubted": doubted * squares,
        }
        for name, values in added.items():
            self._sums[name][where] += values
        source = np.append(_numbers(names.senders, part.senders), -1)[own["spill_source"]]
        self._source[where] = np.where(spilled > self._most_spilled[where], source, self._source[where])
        self._most_spilled[where] = np.maximum(self._most_spilled[where], spilled)
        self._tested[where] |= own["note"] == 0
        self._note[where] = np.maximum(self._note[where], own["note"])

    def result(self) -> dict[str, np.ndarray]:
        sums, tests = self._sums, {name: test.result() for name, test in self._tests.items()}
        squares = np.where(sums["effect_squares"] > 0, sums["effect_squares"], np.nan)
        return (
            {name: sums[name].astype(int) if name.startswith("n_") else sums[name] for name in _ADDED}
            | tests
            | {
                "within_subtypes": np.where(sums["doubted"] > squares / 2, tests["within_subtypes"], 0),
                "spill_share": sums["spilled"] / np.where(sums["senders"] > 0, sums["senders"], np.nan),
                "spill_source": self._source,
                "identity_share": sums["by_identity"] / squares,
                "note": np.where(self._tested, 0, self._note).astype(np.int8),
            }
        )


class _FeatureTotals:
    def __init__(self, names: _Names) -> None:
        self._names, self._pooled = names, _PValues((len(names.features),))
        self._count, self._mean, self._total = np.zeros((3, len(names.features)))

    def add(self, part: EffectSums) -> None:
        where, own, count = self._names.columns(part), part.by_feature, part.by_type["n_cells"].sum(0)
        self._pooled.add(
            where, own["pooled"], part.by_type["n_detected"].sum(0) / self._names.most_detected.sum(0)[where]
        )
        step, share = own["mean"] - self._mean[where], count / np.maximum(self._count[where] + count, 1)
        self._total[where] += own["total"] + step**2 * share * self._count[where]
        self._mean[where] += step * share
        self._count[where] += count

    def result(self) -> dict[str, np.ndarray]:
        return {"pooled": self._pooled.result(), "mean": self._mean, "total": self._total}


class _DriverTotals:
    """A fixed-effect meta-analysis, with Stouffer's sum of signed z-scores."""

    def __init__(self, names: _Names) -> None:
        self._names, n_pairs = names, len(names.pairs)
        self._sums = np.zeros((7, n_pairs, len(names.features)))
        self._form, self._clearest = np.zeros(self._sums.shape[1:], np.int8), np.zeros(self._sums.shape[1:], np.float32)
        self._ranges, self._multiplicity = np.zeros((3, n_pairs, names.n_forms)), np.zeros((n_pairs, names.n_forms))
        self._degrees = np.zeros(n_pairs, int)

    def add(self, part: EffectSums) -> None:
        own, rows = part.drivers, self._names.pair_rows(part)
        if not len(rows):
            return
        where, information = np.ix_(rows, self._names.columns(part)), _information(part)[:, None]
        weight = information * np.isfinite(own.log_pval)
        z = -np.sign(own.effect) * special.ndtri_exp(own.log_pval.astype(np.float64) - np.log(2))
        apart = (np.square(own.error) - np.square(part.shared_error)).clip(0)
        terms = [1, own.effect, own.partial_r2, part.shared_error, weight * apart, weight * np.square(own.error)]
        for sums, term in zip(self._sums, [*(weight * term for term in terms), np.sqrt(weight) * z], strict=True):
            sums[where] += np.nan_to_num(term)
        clarity = np.nan_to_num(z**2)
        self._form[where] = np.where(clarity > self._clearest[where], own.form, self._form[where])
        self._clearest[where] = np.maximum(self._clearest[where], clarity)
        self._ranges[:, rows] += (
            information * (own.high != own.low) * np.stack([np.ones_like(own.low), own.low, own.high])
        )
        self._multiplicity[rows] = np.maximum(self._multiplicity[rows], own.multiplicity)
        self._degrees[rows] += own.degrees

    def result(self) -> tuple[Drivers, np.ndarray]:
        names, weight = self._names, np.where(self._sums[0] > 0, self._sums[0], np.nan)
        effect, partial_r2, shared, apart, if_independent, z = self._sums[1:] / weight
        variance = apart / weight + shared**2
        z *= np.sqrt(if_independent / (variance + 1e-300))
        log_pval = (np.log(2) + special.log_ndtr(-np.abs(z))).clip(np.log(_LEAST_P), np.log(0.9998))
        pairs = np.array(list(names.pairs), int).reshape(-1, 2)
        low, high = self._ranges[1:] / np.where(self._ranges[0] > 0, self._ranges[0], np.inf)
        exposures = np.zeros((0, len(names.drivers))) if names.of_exposures else None
        drivers = Drivers(
            list(names.drivers), exposures, pairs[:, 0], pairs[:, 1], self._degrees, low, high, self._multiplicity,
            self._form, effect, np.sqrt(variance), log_pval, partial_r2,
        )  # fmt: skip
        order = np.lexsort(pairs.T[::-1])
        return drivers.only(order), shared[order]


def _information(part: EffectSums) -> np.ndarray:
    """Give each pair one weight for all features, as a sparse feature's own error grows with its estimate."""
    own, drivers = part.by_type, part.drivers
    noise = (own["residual_squares"] / own["n_cells"].clip(1))[drivers.cell_type]
    variance = (np.square(drivers.error) - np.square(part.shared_error)).clip(1e-30)
    return pd.DataFrame(noise / variance).median(axis=1).fillna(0).to_numpy()
