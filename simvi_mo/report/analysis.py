"""What a report is about."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, Protocol

import pandas as pd

from simvi_mo.data.access import Data
from simvi_mo.data.slots import StoredFit, read_fit
from simvi_mo.diagnostics import Diagnostics
from simvi_mo.errors import InputError
from simvi_mo.tl.cell_types import identities_of

if TYPE_CHECKING:
    from simvi_mo.effects import Effects
    from simvi_mo.tl import Regulation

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

    @cached_property
    def batches(self) -> pd.Series:
        return pd.Series(self.fit.batch, self.data.obs_names, name="batch")

    @cached_property
    def cell_types(self) -> pd.Series:
        """The user's labels or, without any, the joined identity groups by which effects are tested."""
        if key := self.fit.keys.labels_key:
            labels = self.fit.label.reorder_categories(self.fit.label.categories.sort_values())
        else:
            labels = identities_of(self.fit, self.fit.label).cell_type
        return pd.Series(labels, self.data.obs_names, name=key or "identity group")


def ranked(effects: HasTables, *, by_type: bool = False) -> pd.DataFrame:
    """Give a table with responses first, strongest first, and each call beside its feature."""
    table = effects.by_type if by_type else effects.table.rename_axis("feature").reset_index()
    table = table.sort_values("r2_spatial", ascending=False, kind="stable")
    table = table.sort_values("call", key=lambda calls: calls.astype(object).map(_ORDER_OF_CALLS), kind="stable")
    first = ["feature", *["cell_type"] * by_type, "call", "r2_spatial"]
    return table[list(dict.fromkeys([*first, *table]))].reset_index(drop=True)
