"""The units in which lengths and effects are written."""

from collections.abc import Mapping
from typing import Any

from simvi_mo.data.access import Data, unit_key


def length_unit(data: Data, spatial_key: str) -> str:
    return str(data.uns.get(unit_key(spatial_key), "coordinate units"))


def outcome_unit(params: Mapping[str, Any]) -> str:
    """Give the unit of effects with these `Effects.params`."""
    return params.get("unit") or "the outcome's units"
