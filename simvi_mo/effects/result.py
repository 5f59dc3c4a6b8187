"""Estimated effects, held as coefficients and their own design rows."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import psutil
from scipy.special import stdtrit

from simvi_mo._utils.archives import read_archive, write_archive
from simvi_mo._utils.arrays import chunks, fix_signs, gram, inverse_map, subsample
from simvi_mo._utils.files import PathLike
from simvi_mo._utils.lookup import cell_positions, goes_by_position, positions
from simvi_mo._utils.schema import Schema
from simvi_mo.effects.archetypes import Archetypes
from simvi_mo.effects.basis import Basis
from simvi_mo.effects.drivers import Drivers
from simvi_mo.effects.exposures import MIN_MEETING
from simvi_mo.effects.intervals import ArchetypeEffects, within_archetypes
from simvi_mo.effects.patterns import Patterns
from simvi_mo.effects.positivity import Positivity
from simvi_mo.effects.schema import EFFECTS_FIELDS
from simvi_mo.errors import InputError, not_found

MIN_GROUP_CELLS = 20
_EMBEDDED_CELLS, _EMBEDDED_FEATURES = 4000, 1000


@dataclass(repr=False, eq=False)
class Effects:
    """What `spatial_effects` returns. Later changes to the data do not alter it.

    An effect is the change in the outcome relative to a cell of the same type in that type's average surroundings. It
    is in *the outcome's units*:

    RNA, ATAC
        The natural logarithm of 1 + counts, with each cell's counts scaled to the median total. For an abundant
        feature, an effect of 0.69 is a doubling. For a rare one, the same fold change gives a smaller effect.
    Protein
        Those of the plugin's `transform`. For ``"log_share"`` they are as for RNA; for ``"clr"``, the natural logarithm
        of 1 + counts less the cell's mean of it; for ``"arcsinh"``, the arcsinh of the intensity over a fifth of the
        marker's median; for ``"none"``, those of the input.
    Continuous values, obsm slots, obs columns and tables
        Those of the input.

    Attributes
    ----------
    by_type : DataFrame
        A row per feature and cell type.

        ``feature``, ``cell_type`` : str
            Their names.
        ``n_cells`` : int
            The type's cells in which the feature is measured.
        ``n_detected`` : int
            Those of them above the feature's least value.
        ``r2_spatial`` : float
            The effect's variance as a share of the residual's, from 0 to 1.
        ``pval`` : float
            For an effect of zero in every cell of the type, once spill-over is removed. NaN if untested.
        ``qval`` : float
            Weighted Benjamini–Hochberg, over all rows, and never below the feature's ``qval`` in `table`.
        ``call`` : str
            ``"response"`` or ``"confounded"`` at ``qval < 0.05``. Otherwise ``"spill-over"`` if that is all there was
            to see, ``"none"`` or ``"untested"``.
        ``spill_share`` : float
            The share of the type's signal that came from other types, from 0 to 1. It is 0 where no spill-over was
            found or the outcome has no model of it, and can be NaN for a feature that the type lacks.
        ``spill_source`` : str
            The type that sent most. Empty where ``spill_share`` is 0.
        ``identity_share`` : float
            At ``qval < 0.05``, the share of the effect that identity groups and ``X_intrinsic`` could explain, from 0
            to 1. Otherwise NaN.
        ``note`` : str
            Why it is untested, or empty.
        ``driver`` : str
            For a response, the neighbour type or exposure that it follows most clearly. Otherwise, or if none is clear,
            ``"unexplained"``. See `drivers`.
        ``direction`` : str
            ``"up"`` or ``"down"`` with more of the driver, or for an exposure also ``"peak"`` or ``"dip"`` at its
            middle values. Empty without a driver.
    table : DataFrame
        A row per feature, indexed by its name.

        ``r2_intrinsic`` : float
            The share of the variance that identity and covariates explain, from 0 to 1.
        ``r2_spatial`` : float
            The effect's variance as a share of the residual's, over all types, from 0 to 1.
        ``pval`` : float
            For an effect of zero in every type. NaN if untested.
        ``qval`` : float
            Weighted Benjamini–Hochberg, over the features.
        ``call`` : str
            One of the calls of `by_type`: ``"response"`` if it is one in any type, or in the types together.
        ``spill_over``, ``confounded`` : bool
            Whether ``call`` is ``"spill-over"``, or ``"confounded"``.
        ``label`` : str
            The paper's ``"spatial-induced"``, ``"intrinsic-specific"`` or ``"other"``.
        ``note`` : str
            Why it is untested in every type, or empty.
    cells : Index
        The names of all cells, including those without an effect.
    features : Index
        The features, in an order that sorting or filtering `table` does not change.
    params : dict
        The outcome's name, its ``unit`` if its plugin names one, and the settings.
    huber : tuple of float
        The slope, intercept and scale of the robust line of ``r2_spatial`` on ``r2_intrinsic``. NaN with fewer than ten
        features.
    archetypes : object
        The extreme surroundings of which every cell's are a mixture. Its array ``points`` has a row for each, from the
        most to the least used.

    Examples
    --------
    >>> isinstance(fx, smo.Effects)
    True
    >>> strongest = fx.table.query("call == 'response'").nlargest(5, "r2_spatial")
    >>> by_type = fx.by_type[fx.by_type["feature"].isin(strongest.index)]
    """

    table: pd.DataFrame
    by_type: pd.DataFrame
    cells: pd.Index
    features: pd.Index
    params: dict[str, Any]
    huber: tuple[float, float, float]
    archetypes: Archetypes
    _weights: np.ndarray
    _positivity: Positivity
    #: The cells in the regression. The types, bases, archetype effects and gaps have a row for each.
    _rows: np.ndarray
    _cell_type: pd.Categorical
    _basis: Basis
    _coefficients: np.ndarray
    _patterns: Patterns
    _scale: np.ndarray
    _archetype_effects: ArchetypeEffects
    _gaps: dict[int, np.ndarray]
    #: None in a file from before drivers were estimated.
    _drivers: Drivers | None
    #: The obs columns of labels, by which cells can be chosen and grouped.
    _labels: dict[str, pd.Categorical]

    def __repr__(self) -> str:
        calls = ", ".join(f"{count:,} {call}" for call, count in self.table["call"].value_counts().items())
        return f"<simvi_mo.Effects of {len(self._rows):,} cells ({self.flagged.sum():,} flagged); features: {calls}>"

    @property
    def cell_types(self) -> pd.Series:
        """A categorical Series of each cell's type as `by_type` names it; NaN for a cell without an effect."""
        types = self._cell_type.take(inverse_map(self._rows, len(self.cells)), allow_fill=True)
        return pd.Series(types, self.cells, name="cell_type")

    @property
    def archetype_weights(self) -> pd.DataFrame:
        """A DataFrame of cells × archetypes, of shares that sum to 1; NaN for a cell without neighbours."""
        return pd.DataFrame(self._weights, self.cells, self._archetype_names, copy=True)

    @property
    def archetype_positivity(self) -> pd.Series:
        """A Series of each archetype's positivity index, from 0 to 1.

        From 0.95, its cells are of kinds that are found nowhere else.
        """
        return pd.Series(self._positivity.index, self._archetype_names, name="positivity", copy=True)

    @property
    def positivity(self) -> pd.Series:
        """A Series of each cell's positivity index, from 0 to 1.

        It is high where cells like this one occur only in surroundings like its own, so that its effect cannot be told
        from its identity.
        """
        return pd.Series(self._positivity.continuous, self.cells, name="positivity", copy=True)

    @property
    def flagged(self) -> pd.Series:
        """A boolean Series by cell: `positivity` is above 0.7 or, in the paper's modes, its archetype violates it."""
        return pd.Series(self._positivity.flagged, self.cells, name="flagged", copy=True)

    @property
    def _archetype_names(self) -> pd.Index:
        return pd.Index([f"A{index + 1}" for index in range(self._weights.shape[1])], name="archetype")

    def values(self, features: Any = None, cells: Any = None) -> pd.DataFrame:
        """Compute each cell's effects.

        Parameters
        ----------
        features
            Names, positions or a mask. By default all.
        cells
            Names, positions, a mask, or a dict such as ``{"cell_type": "tumour"}``. By default all.

        Returns
        -------
        A float32 DataFrame of cells × features in the outcome's units, NaN where the outcome is unmeasured or the cell
        has no neighbours.

        ``attrs["confounded_cells"]`` : list
            The names of the `flagged` cells among them.

        Examples
        --------
        >>> fx.values(["gene0", "gene1"], cells={"section": "section1"}).shape
        (200, 2)
        """
        columns, chosen = positions(self.features, features, "features"), self._chosen(cells)
        require_room(len(chosen), len(columns))
        rows = inverse_map(self._rows, len(self.cells))[chosen]
        values = self._effects(rows, columns, self._scale[columns].astype(np.float32))
        values[rows < 0] = np.nan
        for at in np.flatnonzero(np.isin(columns, list(self._gaps))):
            values[np.unpackbits(self._gaps[columns[at]])[rows] == 0, at] = np.nan
        frame = pd.DataFrame(values, self.cells[chosen], self.features[columns], copy=False)
        frame.attrs["confounded_cells"] = frame.index[self._positivity.flagged[chosen]].tolist()
        return frame

    def drivers(self, features: Any = None, *, level: float = 0.95) -> pd.DataFrame:
        """Give the effect of each neighbour type, or of each exposure, on each feature in each cell type.

        Each is estimated beside a smooth field, with the clearest other drivers held fixed.

        Parameters
        ----------
        features
            As in `values`.
        level
            The intervals' coverage, between 0 and 1.

        Returns
        -------
        A DataFrame with a row per tested feature, cell type and driver that the type's cells meet.

        ``feature``, ``cell_type`` : str
            What responds, and in which cells.
        ``driver`` : str
            The neighbour type or exposure.
        ``effect`` : float
            The change from ``exposure_low`` to ``exposure_high``, in the outcome's units.
        ``lower``, ``upper`` : float
            Its confidence interval, in the same units.
        ``pval`` : float
            For no change.
        ``qval`` : float
            Benjamini–Hochberg, over the rows of all features, whichever are asked for.
        ``robustness`` : float
            The partial R², from 0 to 1, that a hidden confounder would need with both the driver and the outcome to
            explain the whole effect away.
        ``exposure_low``, ``exposure_high`` : float
            The 5th and 95th percentiles among the type's cells: of a neighbour type's share, from 0 to 1, or of an
            exposure in its own unit. If the two are equal, one end moves to the median of the cells beyond it. For the
            shape ``"peak"``, ``exposure_high`` is the median.
        ``n_neighbours`` : int
            For a neighbour type only: its share is taken among this many nearest cells, which is 6, 18 or 60.
        ``shape`` : str
            For an exposure only: the dose–response curve that fits best. It is ``"linear"`` in the exposure or in its
            ``"rank"``, changes ``"early"`` or ``"late"`` in its range, or has a ``"peak"``.

        Examples
        --------
        >>> clearest = fx.drivers("gene0").nsmallest(3, "pval")
        >>> distance = smo.tl.distance_to(mdata, {"cell_type": "macrophage"})
        >>> by_distance = smo.spatial_effects(mdata, "protein", by="cell_type", exposure=distance).drivers()
        >>> set(by_distance["driver"])
        {'distance to macrophage'}
        """
        _require_share(level)
        columns = positions(self.features, features, "features")
        return self._estimated_drivers.table(columns, self.features, self._scale, self._cell_type.categories, level)

    def by_group(self, labels: Any, features: Any = None, *, cells: Any = None, level: float = 0.95) -> pd.DataFrame:
        """Give the effect of each archetype's surroundings on each group of cells, with intervals.

        Parameters
        ----------
        labels
            An obs column's name, or a label per cell. Pass the same column as `by` of `spatial_effects`, so that
            each group gets slopes of its own.
        features, cells
            As in `values`. By default all.
        level
            The intervals' coverage, between 0 and 1.

        Returns
        -------
        A DataFrame with a row per group, feature and archetype.

        ``group`` : label
            One of `labels`.
        ``feature``, ``archetype`` : str
            Their names. Archetypes are ``"A1"``, ``"A2"``, ...
        ``effect`` : float
            The group's mean change, in the outcome's units, from average surroundings to those of the 5% of cells with
            most weight on the archetype. It is not shrunk.
        ``lower``, ``upper`` : float
            Its confidence interval, in the same units.
        ``n_cells`` : int
            The group's cells that have an effect.
        ``confounded`` : bool
            Whether the archetype violates positivity, or most of the group is flagged.
        ``note`` : str
            Why the effect is NaN, as it is in surroundings that the group's cells do not meet. Otherwise empty.

        Examples
        --------
        >>> fx.by_group("cell_type", ["gene0"])["group"].nunique()
        6
        """
        _require_share(level)
        chosen = np.isin(np.arange(len(self.cells)), self._chosen(cells))
        groups, columns = self._per_cell(labels, chosen)[self._rows], positions(self.features, features, "features")
        index = pd.MultiIndex.from_product(
            [self.features[columns], self._archetype_names], names=["feature", "archetype"]
        )
        tables, within = {}, within_archetypes(self._weights)[self._rows]
        for code, name in enumerate(groups.categories):
            rows = np.flatnonzero(groups.codes == code)
            effect, error = (
                part * self._scale[columns, None] for part in self._archetype_effects.estimate(rows, columns)
            )
            reasons = {
                f"fewer than {MIN_GROUP_CELLS} cells": np.bool_(len(rows) < MIN_GROUP_CELLS),
                "untested, or measured in too few of these cells": np.isnan(error),
                "these cells do not meet such surroundings": within[rows].sum(0) < MIN_MEETING,
            }
            note = np.select(list(reasons.values()), list(reasons), "").ravel()
            effect = np.where(note == "", effect.ravel(), np.nan)
            margin = stdtrit(max(len(rows) - 1, 1), (1 + level) / 2) * error.ravel()
            confounded = self._positivity.violating | (2 * self._positivity.flagged[self._rows[rows]].sum() > len(rows))
            numbers = {"effect": effect, "lower": effect - margin, "upper": effect + margin, "n_cells": len(rows)}
            marks = {"confounded": np.tile(confounded, len(columns)), "note": note}
            tables[name] = pd.DataFrame(numbers | marks, index)
        return pd.concat(tables, names=["group"]).reset_index()

    def by_archetype(self, features: Any = None, *, level: float = 0.95) -> pd.DataFrame:
        """Give `by_group` for all cells together.

        Parameters
        ----------
        features, level
            As in `by_group`.

        Returns
        -------
        A DataFrame with a row per feature and archetype.

        ``feature``, ``archetype``, ``effect``, ``lower``, ``upper``, ``n_cells``, ``confounded``, ``note``
            As in `by_group`.

        Examples
        --------
        >>> effects = fx.by_archetype(["gene0", "gene1"]).pivot(index="feature", columns="archetype", values="effect")
        """
        return self.by_group(np.zeros(len(self.cells), int), features, level=level).drop(columns="group")

    def embedding(self, n_components: int = 10) -> pd.DataFrame:
        """Give the principal components of the cells' effects on the 1,000 most affected features.

        Parameters
        ----------
        n_components
            The most components to give.

        Returns
        -------
        A DataFrame of cells × components, named ``PC0``, ``PC1``, ..., in the outcome's units. NaN for a cell without
        an effect.

        Examples
        --------
        >>> list(fx.embedding(3))
        ['PC0', 'PC1', 'PC2']
        """
        strength = self.table["r2_spatial"].reindex(self.features).to_numpy()
        columns = np.argsort(-strength)[: min(np.isfinite(strength).sum(), _EMBEDDED_FEATURES)]
        if not len(columns):
            raise InputError("No feature was tested, so there are no effects to embed. See table['note'].")
        relative = (self._scale[columns] / self._scale[columns].max()).astype(np.float32)
        some = self._effects(subsample(np.arange(len(self._rows)), _EMBEDDED_CELLS, 0), columns, relative)
        axes = fix_signs(np.linalg.eigh(gram(some, some))[1][:, ::-1][:, :n_components]).astype(np.float32)
        scores = np.full((len(self.cells), axes.shape[1]), np.nan, np.float32)
        for rows in chunks(len(self._rows), 500_000):
            scores[self._rows[rows]] = self._effects(
                np.arange(rows.start, rows.stop), columns, relative[:, None] * axes
            )
        return pd.DataFrame(scores * self._scale[columns].max(), self.cells).add_prefix("PC")

    def save(self, path: PathLike) -> None:
        """Write one file of tensors and JSON, which `load_effects` reads.

        It holds the cells' names, positions and exposures. Of obs, it holds only the labels that `fit` or
        `spatial_effects` was given by name, as the others may say more about patients than you mean to share.

        Parameters
        ----------
        path
            The file to write. An earlier one stays whole until the new one is.

        Examples
        --------
        >>> fx.save("rna_effects.safetensors")
        """
        named = {key: self._labels[key] for key in self.params.get("label_columns", [])}
        write_archive(path, "effects", _SCHEMA.dump(replace(self, _labels=named)))

    def _effects(self, rows: np.ndarray, columns: np.ndarray, loadings: np.ndarray) -> np.ndarray:
        """Give the effects on `columns`, times a number for each or a matrix with a row for each."""
        coefficients = self._coefficients[:, :, columns]
        values = self._basis.effects(rows, coefficients * loadings if loadings.ndim == 1 else coefficients @ loadings)
        self._patterns.add_to(values, rows, columns, loadings)
        return values

    @property
    def _estimated_drivers(self) -> Drivers:
        if self._drivers is None:
            raise InputError("These effects were saved by a release without drivers. Run spatial_effects again.")
        return self._drivers

    def _column(self, key: str) -> pd.Categorical:
        if key not in self._labels:
            where = "the obs columns of labels that these effects hold"
            raise not_found(key, where, self._labels, f"Or pass data.obs[{key!r}], or for cells a mask made from it.")
        return self._labels[key]

    def _chosen(self, cells: Any) -> np.ndarray:
        return cell_positions(self.cells, cells, self._column)

    def _per_cell(self, labels: Any, chosen: np.ndarray) -> pd.Categorical:
        if isinstance(labels, str):
            labels = self._column(labels)
        if isinstance(labels, pd.Series) and not labels.index.equals(self.cells):
            names, cells = labels.index.astype(str), self.cells.astype(str)
            if names.isin(cells).any() and not goes_by_position(cells, labels.index, "the labels"):
                labels = labels.set_axis(names).reindex(cells)
        if len(labels) != len(self.cells) or pd.isna(labels).all():
            raise InputError(f"Give a label for each of the {len(self.cells):,} cells, as in mdata.obs['cell_type'].")
        groups = pd.Categorical(labels).copy()
        groups[~chosen] = np.nan
        if groups.isna().all():
            raise InputError("`cells` selects no cell with a label. Widen the selection.")
        return groups.remove_unused_categories()


def require_room(n_cells: int, n_features: int) -> None:
    if (size := 4 * n_cells * n_features) > psutil.virtual_memory().total / 2:
        raise InputError(f"These effects would take {size / 2**30:,.0f} GB. Ask for fewer features or cells.")


def _require_share(level: float) -> None:
    if not 0 < level < 1:
        raise InputError(f"level is {level}. Give a share, such as 0.95.")


_SCHEMA = Schema(Effects, *EFFECTS_FIELDS)


def load_effects(path: PathLike) -> Effects:
    """Read what `Effects.save` wrote.

    Parameters
    ----------
    path
        The file to read.

    Returns
    -------
    The `Effects`.

    Examples
    --------
    >>> fx.save("rna_effects.safetensors")
    >>> smo.load_effects("rna_effects.safetensors").table.equals(fx.table)
    True
    """
    return _SCHEMA.load(read_archive(path, "effects"))
