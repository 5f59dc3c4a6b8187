"""The units in which lengths and effects are written."""

from collections.abc import Mapping
from typing import Any

from simvi_mo.data.access import SPATIAL_UNIT, Data


def length_unit(data: Data) -> str:
    return str(data.uns.get(SPATIAL_UNIT, "coordinate units"))


def outcome_unit(params: Mapping[str, Any]) -> str:
    """Give the unit of effects with these `Effects.params`."""
    return params.get("unit") or "the outcome's units"
