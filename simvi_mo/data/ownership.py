"""Tell what we wrote under a common name, such as ``X_lsi`` or ``niche``, from what the user keeps there.

Each such slot has a checksum per cell, which survives saving and subsetting but not a change to the values.
"""

from typing import Any, Literal

import numpy as np
import pandas as pd

from simvi_mo._utils.progress import logger
from simvi_mo.data.access import Data
from simvi_mo.errors import InputError

Kind = Literal["obs", "obsm"]
#: In ``obsm``, a column of checksums for each slot; in ``uns``, the slots' names and the fits that they depend on.
LEDGER = "written_by_simvi_mo"


def is_free(data: Data, kind: Kind, name: str) -> bool:
    """Tell whether a slot is absent, or still holds what we wrote."""
    if name not in getattr(data, kind):
        return True
    if (entry := _entries(data).get(f"{kind}:{name}")) is None:
        return False
    return bool(np.allclose(_checksums(data, kind, name), entry[0], rtol=1e-6, atol=1e-6, equal_nan=True))


def is_listed(data: Data, kind: Kind, name: str) -> bool:
    return f"{kind}:{name}" in _entries(data)


def require_free_column(data: Data, key: str) -> None:
    if not isinstance(key, str) or "/" in key:
        raise InputError(f"key_added={key!r} could not be saved. Choose a name without a slash.")
    if not is_free(data, "obs", key):
        raise InputError(
            f"obs[{key!r}] holds values of your own, which would be replaced. Pass another key_added, such as "
            f"'simvi_mo_{key}', or delete that column."
        )


def write(data: Data, kind: Kind, name: str, values: Any, depends_on: str = "") -> None:
    """Write a slot, and note it as ours. `depends_on` names the record of a fit without which it is stale."""
    getattr(data, kind)[name] = values
    _store(data, _entries(data) | {f"{kind}:{name}": (_checksums(data, kind, name), depends_on)})


def drop_dependents(data: Data, record: str, spared: set[str | None]) -> None:
    """Delete our obs columns that came from a fit which is being replaced."""
    entries = _entries(data)
    for slot in [slot for slot, (_, depends_on) in entries.items() if depends_on == record]:
        name = slot.removeprefix("obs:")
        if name in data.obs and name not in spared and is_free(data, "obs", name):
            logger.warning("Removed obs[%r], which came from the earlier fit.", name)
            del data.obs[name], entries[slot]
            _store(data, entries)


def _entries(data: Data) -> dict[str, tuple[np.ndarray, str]]:
    listed, table = data.uns.get(LEDGER), data.obsm.get(LEDGER)
    if listed is None or table is None or table.shape[1] != len(listed["slots"]):
        return {}
    columns = zip(listed["slots"], np.asarray(table).T, listed["depends_on"], strict=True)
    return {str(slot): (checksums, str(record)) for slot, checksums, record in columns}


def _store(data: Data, entries: dict[str, tuple[np.ndarray, str]]) -> None:
    data.obsm[LEDGER] = np.column_stack([np.empty((data.n_obs, 0)), *(checksums for checksums, _ in entries.values())])
    data.uns[LEDGER] = {"slots": list(entries), "depends_on": [record for _, record in entries.values()]}


def _checksums(data: Data, kind: Kind, name: str) -> np.ndarray:
    values = getattr(data, kind)[name]
    if kind == "obs":  # our labels are numbers from 0
        codes, labels = pd.factorize(values)
        return np.array([*(float(label) if str(label).isdecimal() else -1 for label in labels), np.nan])[codes]
    if not isinstance(values, np.ndarray) or values.dtype.kind not in "biuf":
        return np.full(data.n_obs, np.inf)
    values = values.reshape(len(values), -1)
    return np.einsum("ij,j->i", values, np.cos(np.arange(values.shape[1])))
