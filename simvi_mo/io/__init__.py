"""Read instruments' output, saved objects and users' tables; write results safely."""

from simvi_mo.io.barcodes import join_table
from simvi_mo.io.features import split_modalities
from simvi_mo.io.reading import read
from simvi_mo.io.samples import read_samples
from simvi_mo.io.tables import read_table, write_table
from simvi_mo.io.writing import write

__all__ = ["join_table", "read", "read_samples", "read_table", "split_modalities", "write", "write_table"]
