"""Read instruments' output, saved objects and users' tables; write results safely."""

from simvi_mo.io.tables import read_table, write_table

__all__ = ["read_table", "write_table"]
