"""The comparison of two conditions that the options, or the columns of a sheet, ask for."""

from __future__ import annotations

from argparse import Namespace
from dataclasses import dataclass

import numpy as np
import pandas as pd
from anndata import AnnData

import simvi_mo as smo
from simvi_mo._utils.progress import logger
from simvi_mo.data.access import Data
from simvi_mo.errors import InputError, not_found
from simvi_mo.io.tables import find_column
from simvi_mo.tl.comparison import Replicates


@dataclass(frozen=True, eq=False)
class Conditions:
    patient_key: str
    condition_key: str
    replicates: Replicates

    @classmethod
    def of(cls, data: Data, args: Namespace) -> Conditions | None:
        """Check what the options ask for on the rows of `data`. Give None if they ask for nothing."""
        keys = [getattr(args, name, None) for name in ("patient_key", "condition_key", "conditions")]
        return cls._checked(data, *keys) if any(keys) else None

    @classmethod
    def of_sheet(cls, table: pd.DataFrame, args: Namespace) -> tuple[Conditions | None, list[str]]:
        """Without options, go by the columns patient and condition. Also give why they allow no comparison."""
        rows = AnnData(obs=table.set_axis(table.index.astype(str)))
        keys = args.patient_key or find_column(table, "patient"), args.condition_key or find_column(table, "condition")
        if args.patient_key or args.condition_key or args.conditions:
            for key in (key for key in keys if key and key not in table):
                raise not_found(key, "the columns of the sheet", table)
            return cls._checked(rows, *keys, args.conditions), []
        if keys[1] is None:
            return None, []
        try:
            return cls._checked(rows, *keys, None), []
        except InputError as error:
            logger.warning(note := f"The conditions were not compared. {error}")
            return None, [note]

    @classmethod
    def _checked(
        cls, data: Data, patient_key: str | None, condition_key: str | None, conditions: list[str] | None
    ) -> Conditions:
        if not (patient_key and condition_key):
            raise InputError(
                "A comparison needs both --patient-key and --condition-key. If each sample is of another patient, "
                "name the column of samples as --patient-key."
            )
        reference, group = conditions or (None, None)
        used = np.ones(data.n_obs, bool)
        return cls(patient_key, condition_key, Replicates.of(data, patient_key, condition_key, reference, group, used))

    def compare(self, data: Data, effects: smo.Effects) -> pd.DataFrame:
        reference, group = self.replicates.names
        keys = {"sample_key": self.patient_key, "condition_key": self.condition_key}
        return smo.tl.compare(data, effects, **keys, reference=reference, group=group)  # type: ignore[arg-type]
