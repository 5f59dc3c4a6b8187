"""What a report is about."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np
import pandas as pd

from simvi_mo._utils.files import file_stems
from simvi_mo.data.access import Data, coordinates, obs_column, obs_keys
from simvi_mo.data.graph import from_coordinates, located_rows
from simvi_mo.data.slots import StoredFit, read_fit
from simvi_mo.diagnostics import Diagnostics
from simvi_mo.effects.drivers import UNEXPLAINED
from simvi_mo.errors import InputError
from simvi_mo.pl.units import outcome_unit
from simvi_mo.tl.cell_types import identities_of
from simvi_mo.tl.description import Description
from simvi_mo.tl.problems import types_of

if TYPE_CHECKING:
    from simvi_mo.effects import Effects
    from simvi_mo.tl import Regulation

#: Enough neighbouring positions to tell a grid of spots.
_PROBED_CELLS = 500
_N_MARKERS = 3
_ORDER_OF_CALLS = {"response": 0, "spill-over": 1, "confounded": 2, "none": 3, "untested": 4}


@dataclass(frozen=True)
class Overall:
    """The size of a cohort whose tables a report has, though its data are one bundle of sections."""

    n_cells: int
    n_sections: int
    n_fitted: int
    n_bundles: int


class HasTables(Protocol):
    """What the tables of a run need of an `Effects`."""

    @property
    def table(self) -> pd.DataFrame: ...

    @property
    def by_type(self) -> pd.DataFrame: ...

    def drivers(self, features: Any) -> pd.DataFrame: ...


@dataclass
class Analysis:
    """The arguments of `write`, with everything that goes by outcome in a dict."""

    data: Data
    effects: Mapping[str, Effects]
    controls: Mapping[str, Effects] = field(default_factory=dict)
    measured: pd.DataFrame | None = None
    regulation: Regulation | None = None
    niche_key: str | None = None
    notes: list[str] = field(default_factory=list)
    fit_key: str | None = None
    #: Analyses that were asked for but could not be done, and why.
    failures: list[str] = field(default_factory=list)
    overall: Overall | None = None
    #: A cohort's tables, where they cover more cells than `data` hold.
    totals: dict[str, HasTables] = field(default_factory=dict)
    #: Results of `tl.compare`.
    comparisons: dict[str, pd.DataFrame] = field(default_factory=dict)
    #: Whether the reader used the command line, and has its files beside the report.
    from_command: bool = False
    #: The number of cells pooled for niches, if it is known.
    niche_scale: float | None = None
    #: The file of a model that was fitted to other data.
    applied_model: str | None = None

    def say(self, in_python: str, on_command_line: str) -> str:
        return on_command_line if self.from_command else in_python

    @property
    def tables(self) -> dict[str, HasTables]:
        return {**self.effects, **self.totals}

    @property
    def stems(self) -> dict[str, str]:
        return file_stems(self.tables)

    @property
    def bundle_suffix(self) -> str:
        """Stands for a bundle's number in the name of a file that goes by cell."""
        return ".NNN" if self.overall else ""

    def params(self, name: str) -> dict[str, Any]:
        """Give an outcome's settings. One that only a cohort's totals have was estimated like the first."""
        if name in self.effects:
            return self.effects[name].params
        return next(iter(self.effects.values())).params | {"unit": None}

    def unit(self, name: str) -> str:
        return outcome_unit(self.params(name))

    def outcome(self, name: str) -> Any:
        """Give what selects an outcome's values again, or None."""
        given = None if self.measured is None else self.measured.select_dtypes(["number", "bool"])
        return self.params(name).get("outcome") or given

    @cached_property
    def by_type(self) -> dict[str, pd.DataFrame]:
        """By outcome: `Effects.by_type`, with the effect of each named driver. Calls come first, as in `ranked`."""
        return {name: _with_sizes(each) for name, each in self.tables.items()}

    @cached_property
    def fit(self) -> StoredFit:
        return read_fit(self.data, self.fit_key)

    @property
    def diagnostics(self) -> Diagnostics:
        if self.fit.record.diagnostics is None:
            raise InputError("These cells were embedded by a model that did not finish training. Fit them again.")
        return self.fit.record.diagnostics

    @property
    def n_sections(self) -> int:
        return self.overall.n_sections if self.overall else pd.Series(self.fit.library).nunique()

    @property
    def n_cells(self) -> int:
        return self.overall.n_cells if self.overall else self.data.n_obs

    @property
    def n_steps(self) -> int:
        return int(self.fit.record.history["step"].max())

    @cached_property
    def batches(self) -> pd.Series:
        return pd.Series(self.fit.batch, self.data.obs_names, name="batch")

    @cached_property
    def noun(self) -> str:
        xy = coordinates(self.data, self.fit.keys.spatial_key)
        xy = xy[max(located_rows(xy, self.fit.library.codes), key=len)]
        patch = xy[np.argsort(np.linalg.norm(xy - np.median(xy, 0), axis=1))[:_PROBED_CELLS]]
        return "spots" if from_coordinates(patch, np.zeros(len(patch), int)).on_lattice(patch) else "cells"

    @property
    def labels_key(self) -> str | None:
        """The obs column of the user's cell types, by which the first outcome was tested."""
        by = next((effects.params.get("by") for effects in self.effects.values()), None)
        return by if by in obs_keys(self.data) else self.fit.keys.labels_key

    @cached_property
    def cell_types(self) -> pd.Series:
        """The user's labels or, without any, the joined identity groups by which effects are tested."""
        if key := self.labels_key:
            labels = types_of(self.data, self.fit, None if key == self.fit.keys.labels_key else key)
            labels = labels.reorder_categories(labels.categories.sort_values())
        else:
            labels = identities_of(self.fit, self.fit.label).cell_type
        return pd.Series(labels, self.data.obs_names, name=key or "identity group")

    @cached_property
    def markers(self) -> dict[str, str]:
        """What marks each identity group, as its name says nothing. Empty if the user gave the types."""
        if self.labels_key:
            return {}
        table = Description(self.data, self.cell_types, self.fit_key, needs_markers=False).table(_N_MARKERS)
        return {group: ", ".join(map(str, own)) for group, own in table["markers"].items() if own}

    @cached_property
    def niches(self) -> pd.DataFrame | None:
        """The table of `tl.describe`."""
        if self.niche_key is None:
            return None
        by = None if self.labels_key == self.fit.keys.labels_key else self.labels_key
        return Description(self.data, self.niche_key, self.fit_key, by, needs_markers=False).table()

    @cached_property
    def named_niches(self) -> pd.Series | None:
        if self.niche_key is None or self.niches is None:
            return None
        names = {key: f"{key}: {name}" if name else str(key) for key, name in self.niches["name"].items()}
        return obs_column(self.data, self.niche_key).astype("category").cat.rename_categories(names)


def ranked(table: pd.DataFrame) -> pd.DataFrame:
    """Give `table` or `by_type` with responses first, strongest first, and each call beside its feature."""
    table = _with_features(table).sort_values("r2_spatial", ascending=False, kind="stable")
    table = table.sort_values("call", key=lambda calls: calls.astype(object).map(_ORDER_OF_CALLS), kind="stable")
    first = [name for name in ("feature", "cell_type", "call", "r2_spatial") if name in table]
    return table[list(dict.fromkeys([*first, *table]))].reset_index(drop=True)


def by_pvalue(comparison: pd.DataFrame) -> pd.DataFrame:
    """Give a result of `tl.compare` with the clearest differences first."""
    return _with_features(comparison).sort_values("pval", kind="stable")


def _with_features(table: pd.DataFrame) -> pd.DataFrame:
    """A table by feature has the names in its index, and one by type in a column."""
    return table if "feature" in table else table.reset_index(names="feature")


def _with_sizes(effects: HasTables) -> pd.DataFrame:
    rows = effects.by_type
    called = ~rows["call"].isin(["none", "untested"])
    # The others keep their order, in which they compress far better.
    rows = pd.concat([ranked(rows[called]), rows[~called]], ignore_index=True)
    keys = ["feature", "cell_type", "driver"]
    named = rows.loc[(rows["call"] == "response") & (rows["driver"] != UNEXPLAINED), keys]
    sizes = pd.DataFrame(
        columns=["effect", "lower", "upper", "driver_qval", "n_neighbours", "driver_range"], dtype=float
    )
    if len(named):
        found = named.reset_index().merge(effects.drivers(named["feature"].unique())).set_index("index")
        found = found.assign(n_neighbours=found.get("n_neighbours", 0), driver_qval=found["qval"])
        found["driver_range"] = [
            f"{low:.0%} to {high:.0%} of {reach}" if reach else f"{low:.3g} to {high:.3g}"
            for low, high, reach in zip(
                found["exposure_low"], found["exposure_high"], found["n_neighbours"], strict=True
            )
        ]
        sizes = found[sizes.columns]
    return rows.join(sizes)
