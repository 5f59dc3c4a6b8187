"""Say what each niche or archetype is made of, and give it a name."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.special import ndtri

from simvi_mo._utils.arrays import indicator
from simvi_mo._utils.matrices import Matrix
from simvi_mo._utils.progress import logger
from simvi_mo.data import access
from simvi_mo.data.slots import StoredFit, has_record, read_fit, read_graph
from simvi_mo.data.spatialdata import takes_spatialdata
from simvi_mo.errors import InputError, not_found
from simvi_mo.tl.clusters import effect_rows

if TYPE_CHECKING:
    from simvi_mo.data.modalities import ModalityChoice
    from simvi_mo.effects import Effects

#: Most cells are mixtures of archetypes. At this power a weight of one half counts 1/16, so the purest cells decide.
_SHARPNESS = 4
#: An enriched type has these odds over those elsewhere. Unlike a ratio of shares, the commonest type can reach them.
_MIN_ODDS_RATIO = 1.5
#: Odds alone would call a type enriched where it rises from 96% to 100%.
_MIN_SHARE_RATIO = 1.1
#: Below this share, a type says little about a place, however rare it is elsewhere.
_MIN_SHARE = 0.02
#: A second type joins the name if it has this much of the first's score.
_MIN_SECOND_SCORE = 0.25
#: In standard deviations. With many cells, smaller differences are significant but mark nothing.
_MIN_DIFFERENCE = 0.1
#: The chance that noise alone gives a place a marker, or an enriched type, if cells were independent.
_FALSE_ALARMS = 0.01
#: Cells read of each place. They fix a mean to 0.015 standard deviations, well within `_MIN_DIFFERENCE`.
_CELLS_PER_PLACE = 5000
#: As many as fit a legend's line, and a table's cell.
_N_IN_NAME, _N_COMMONEST = 2, 4
#: More values than this are measurements or barcodes, and not places.
_MAX_PLACES = 500


@takes_spatialdata
def describe(
    data: access.Data,
    places: str | Effects = "niche",
    *,
    by: str | None = None,
    modality: str | None = None,
    n_markers: int = 5,
    modalities: ModalityChoice = None,
    fit_key: str | None = None,
) -> pd.DataFrame:
    """Give each niche or archetype its enriched cell types, its markers and a name. Nothing is written to `data`.

    A niche is described by its own cells. An archetype is a kind of surroundings, so it is described by the neighbours
    of the cells that have most weight on it. Each is compared with the rest of the tissue. This is a description and
    not a test: the places were found in the same data.

    Parameters
    ----------
    data
        A MuData or AnnData.
    places
        An obs column of niches or other regions, or a result of `spatial_effects` for its archetypes.
    by
        The obs column of cell types. By default the `by` of the effects, else the fit's labels, else its identity
        groups with similar ones joined.
    modality
        Where to look for markers: a modality's key, or an obsm slot. By default the fit's first modality.
    n_markers
        The most markers to list. Names do not depend on it.
    modalities
        As in `spatial_effects`.
    fit_key
        The `key_added` of the fit. By default that of the effects.

    Returns
    -------
    A DataFrame with a row per niche or archetype, indexed by its id.

    ``name`` : str
        One or two enriched cell types or, without labels or any enriched type, markers. Places that would share a name
        get, in brackets, the marker that best tells each from the others, or else a number. A place in which nothing
        stands out is ``"mixed"``.
    ``n_cells`` : int
        The niche's cells, or the cells whose largest weight is on the archetype.
    ``cell_types`` : list
        The types that make up at least 2% of the place, with at least 1.5 times their odds and 1.1 times their share
        elsewhere. They are in falling order of share × log(share / share elsewhere).
    ``markers`` : list
        The features whose mean, on the scale of effects, most exceeds that elsewhere, in standard deviations. Of a
        large place, about 5,000 cells are read.
    ``composition`` : str
        The four commonest types, with their shares in percent.

    Examples
    --------
    >>> mdata.obs["place"] = mdata.obs["niche"].map(smo.tl.describe(mdata, "niche")["name"])
    >>> list(smo.tl.describe(mdata, fx).index[:2])
    ['A1', 'A2']
    """
    if not isinstance(n_markers, int | np.integer) or n_markers < 0:
        raise InputError(f"n_markers is {n_markers!r}. Give a whole number from 0.")
    return Description(data, places, fit_key, by, modality, modalities).table(n_markers)


def place_names(data: access.Data, places: str | Effects, fit_key: str | None = None) -> dict[Hashable, str]:
    """Give the names of `describe` for a plot, which must be drawn even if there are none to give."""
    try:
        return Description(data, places, fit_key, needs_markers=False).names.to_dict()
    except InputError as error:
        logger.warning(f"The places are shown without names. {error}")
        return {}


class _Means(NamedTuple):
    """Means by place and feature, and the numbers of equally weighted cells that would give their precision."""

    values: np.ndarray
    sizes: np.ndarray

    def excess(self, other: _Means, spread: np.ndarray) -> np.ndarray:
        """Give by how many standard deviations these lie above `other`, or 0 where that could be noise."""
        with np.errstate(divide="ignore", invalid="ignore"):
            difference = (self.values - other.values) / spread
            score = difference / np.sqrt(1 / self.sizes + 1 / other.sizes)
        return np.where(score > -ndtri(_FALSE_ALARMS / max(len(spread), 1)), difference, 0)


class _Profiles:
    """Weighted sums by place, the last of which is the whole tissue. Chunks of cells are added in turn."""

    def __init__(self, features: pd.Index, n_places: int) -> None:
        self.features, self._squares = features, np.zeros(len(features))
        self._totals, self._weights, self._squared_weights = np.zeros((3, n_places + 1, len(features)))

    def add(self, weights: sparse.csr_matrix, values: Matrix) -> None:
        """Add cells × features, given cells × places. NaN marks what is unmeasured."""
        known, by_place = sparse.csr_matrix(values, dtype=np.float64, copy=True), weights.T.tocsr()
        gaps = sparse.csr_matrix((np.isnan(known.data), known.indices, known.indptr), known.shape, copy=True)
        known.data[gaps.data] = 0
        gaps.eliminate_zeros()
        self._totals += (by_place @ known).toarray()
        self._squares += (by_place[-1] @ known.power(2)).toarray()[0]
        for sums, each in ((self._weights, by_place), (self._squared_weights, by_place.power(2))):
            sums += np.asarray(each.sum(1)) - (each @ gaps).toarray()

    def means(self, mixture: np.ndarray) -> _Means:
        """Give the means of sums and differences of places, with a row of `mixture` for each."""
        totals, weights, squared = (mixture @ sums for sums in (self._totals, self._weights, self._squared_weights))
        # Subtraction leaves rounding errors where nothing is left.
        weights = np.where(weights > 1e-9 * self._weights[-1], weights, np.nan)
        return _Means(totals / weights, weights**2 / np.maximum(squared, 1e-300))

    def contrast(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        """Give the `_Means.excess` of one mixture of places over another."""
        with np.errstate(divide="ignore", invalid="ignore"):
            square, mean = self._squares / self._weights[-1], self._totals[-1] / self._weights[-1]
        # The variance of a constant is rounding error.
        spread = np.sqrt(np.where(square - mean**2 > 1e-10 * square, square - mean**2, np.nan))
        return self.means(first).excess(self.means(second), spread)


@dataclass(eq=False)
class Description:
    """The arguments of `describe`, and each part of its answer on demand, so that names seldom need the matrix."""

    data: access.Data
    #: As in `describe`, or a label for each cell.
    places: str | pd.Series | Effects
    fit_key: str | None = None
    by: str | None = None
    modality: str | None = None
    modalities: ModalityChoice = None
    #: If not, a matrix that cannot be read gives no markers, and no error.
    needs_markers: bool = True

    def __post_init__(self) -> None:
        access.modalities_of(self.data)
        if isinstance(self.places, str | pd.Series):
            self.ids, own, weights = _niches(self.data, self.places)
        else:
            rows = effect_rows(self.data, self.places, None)
            self.fit_key = self.fit_key or self.places.params.get("fit_key")
            self.ids, own, weights = _archetypes(self.data, self.places, rows, self.fit_key)
        #: Each cell's place, or -1.
        self._own = own
        #: Cells × places and then the whole tissue, of which the places are disjoint parts.
        self._weights = sparse.hstack([weights, np.ones((len(own), 1))], format="csr")
        self.n_cells = np.bincount(own + 1, minlength=len(self.ids) + 1)[1:]
        self._inside = np.eye(len(self.ids), len(self.ids) + 1)
        self._outside = np.eye(len(self.ids) + 1)[-1] - self._inside

    def table(self, n_markers: int = 5) -> pd.DataFrame:
        columns = {
            "name": self.names,
            "n_cells": self.n_cells,
            "cell_types": [list(scores.index) for scores in self._enriched],
            "markers": [markers.head(n_markers).index.tolist() for markers in self._markers],
            "composition": [
                ", ".join(f"{kind} {share:.0%}" for kind, share in row[row >= 0.005].nlargest(_N_COMMONEST).items())
                for _, row in self._shares.iterrows()
            ],
        }
        return pd.DataFrame(columns, self.ids)

    @cached_property
    def names(self) -> pd.Series:
        words = [self._words(at) for at in range(len(self.ids))]
        # Without a matrix to look at, nothing shows that a place is mixed.
        blank = "mixed" if all(words) or len(self._features.features) else ""
        names, alike = [", ".join(own) or blank for own in words], defaultdict(list)
        for at, own in enumerate(words):
            alike[frozenset(own)].append(at)
        for twins in (twins for twins in alike.values() if len(twins) > 1):
            inside, profiles = self._inside[twins], self._features
            # A feature must stand out from the whole tissue too, or it would only say what a twin lacks.
            excesses = [profiles.contrast(inside, other) for other in (inside.sum(0) - inside, self._outside[twins])]
            for at, excess in zip(twins, np.minimum(*excesses), strict=True):
                best = _ranked(excess, profiles.features, _MIN_DIFFERENCE).index
                names[at] += next((f" ({feature})" for feature in best if str(feature) not in words[at]), "")
        for at, name in enumerate(names):
            number = 1
            while name and names[at] in names[:at]:
                number += 1
                names[at] = f"{name} ({number})"
        return pd.Series(names, self.ids, dtype=object)

    def _words(self, at: int) -> list[str]:
        if self._labels is not None and len(scores := self._enriched[at]):
            return list(scores.index[scores >= _MIN_SECOND_SCORE * scores.iloc[0]][:_N_IN_NAME])
        return [str(feature) for feature in self._markers[at].index[:_N_IN_NAME]]

    @cached_property
    def _fitted(self) -> StoredFit | None:
        return read_fit(self.data, self.fit_key) if self.fit_key or has_record(self.data, None) else None

    @cached_property
    def _labels(self) -> pd.Categorical | None:
        """The user's cell types, whose names mean something to a reader."""
        if self.by is not None:
            return _few_values(access.categories(self.data, self.by), self.by, "Give by= a column of cell types.")
        if not isinstance(self.places, str | pd.Series) and (by := self.places.params.get("by")):
            if by in access.obs_keys(self.data):
                return access.categories(self.data, by)
            return self.places.cell_types.array.take(effect_rows(self.data, self.places, None), allow_fill=True)
        return self._fitted.label if self._fitted and self._fitted.keys.labels_key else None

    @cached_property
    def _types(self) -> _Profiles:
        from simvi_mo.tl.cell_types import identities_of

        if (types := self._labels) is None and self._fitted:
            types = identities_of(self._fitted, self._fitted.label).cell_type
        profiles = _Profiles(pd.Index([] if types is None else types.categories), len(self.ids))
        if types is not None:
            profiles.add(self._weights, indicator(types.codes, len(types.categories)))
        return profiles

    @cached_property
    def _shares(self) -> pd.DataFrame:
        return pd.DataFrame(self._types.means(self._inside).values, columns=self._types.features)

    @cached_property
    def _enriched(self) -> list[pd.Series]:
        """For each place, the scores of its enriched types, best first."""
        share = self._shares.to_numpy()
        # One cell stands in for none, so that a type found nowhere else has a finite score.
        rest = np.maximum(self._types.means(self._outside).values, 1 / self.data.n_obs)
        enriched = share >= np.maximum(_MIN_SHARE_RATIO * rest, _MIN_SHARE)
        enriched &= share * (1 - rest) >= _MIN_ODDS_RATIO * rest * (1 - share)
        enriched &= self._types.contrast(self._inside, self._outside) > 0
        scores = np.where(enriched, share * np.log(np.maximum(share / rest, 1)), 0)
        return [_ranked(row, self._types.features, 0) for row in scores]

    @cached_property
    def _markers(self) -> list[pd.Series]:
        excess = self._features.contrast(self._inside, self._outside)
        return [_ranked(row, self._features.features, _MIN_DIFFERENCE) for row in excess]

    @cached_property
    def _features(self) -> _Profiles:
        try:
            return self._read_features()
        except InputError as error:
            if self.needs_markers:
                raise
            logger.warning(f"The places are described without markers, as the matrix cannot be read. {error}")
            return _Profiles(pd.Index([]), len(self.ids))

    def _read_features(self) -> _Profiles:
        from simvi_mo.tl.outcomes import choose_outcome

        data, fitted, available = self.data, self._fitted, access.populated(self.data)
        in_order = [*(key for key in (fitted.record.modalities if fitted else ()) if key in available), *available]
        chance = np.minimum(_CELLS_PER_PLACE / np.bincount(self._own + 1)[self._own + 1], 1)
        kept = np.random.default_rng(0).random(data.n_obs) < chance
        weights = sparse.diags(kept / chance).tocsr() @ self._weights
        # A file is read in runs of rows, which leaving some out would not shorten.
        if not (kept.all() or any(adata.isbacked for adata in available.values())):
            data, weights = data[kept], weights[kept]
            fitted = fitted and read_fit(data, self.fit_key)
        outcome = choose_outcome(data, self.modality or in_order[0], fitted, self.modalities).outcome
        weights = sparse.diags(outcome.measured.astype(float)).tocsr() @ weights
        profiles = _Profiles(outcome.features, len(self.ids))
        for cells, values in outcome.stream(np.arange(len(outcome.features)), None):
            profiles.add(weights[cells], values)
        return profiles


def _niches(data: access.Data, places: str | pd.Series) -> tuple[pd.Index, np.ndarray, sparse.csr_matrix]:
    """Give the ids, each cell's own place, and the cells × places weights by which they are described."""
    key = places if isinstance(places, str) else str(places.name)
    try:
        column = access.obs_column(data, key) if isinstance(places, str) else places
    except InputError:
        if key in access.obs_keys(data):
            raise
        raise not_found(key, "obs", access.obs_keys(data), "Run smo.tl.niches(data) first.") from None
    labels = _few_values(pd.Categorical(column).remove_unused_categories(), key, "Name a column of niches.")
    own = labels.codes.astype(int)
    return labels.categories.rename(key), own, indicator(own, len(labels.categories))


def _archetypes(
    data: access.Data, effects: Effects, rows: np.ndarray, fit_key: str | None
) -> tuple[pd.Index, np.ndarray, sparse.csr_matrix]:
    """Give what `_niches` does. Without a fit's graph, the cells stand in for their neighbours."""
    table = effects.archetype_weights
    mixtures = np.nan_to_num(access.take_rows(table.to_numpy(), rows))
    # The first column wins for cells without weights.
    own, weights = np.column_stack([np.zeros(len(rows)), mixtures]).argmax(1) - 1, mixtures**_SHARPNESS
    if has_record(data, fit_key):
        # A cell counts by the mean weight of those whose neighbour it is, so that it never counts more than once.
        surrounded = (read_graph(data, fit_key) != 0).T
        weights = surrounded @ weights / np.maximum(surrounded.getnnz(1), 1)[:, None]
    return table.columns, own, sparse.csr_matrix(weights)


def _few_values(labels: pd.Categorical, key: str, remedy: str) -> pd.Categorical:
    if not 0 < len(labels.categories) <= _MAX_PLACES:
        raise InputError(f"obs[{key!r}] has {len(labels.categories):,} values. {remedy}")
    return labels


def _ranked(scores: np.ndarray, names: pd.Index, floor: float) -> pd.Series:
    return pd.Series(scores, names)[scores > floor].sort_values(ascending=False, kind="stable")
