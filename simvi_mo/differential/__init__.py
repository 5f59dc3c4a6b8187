"""Tests between two groups of rows, on arrays only. `simvi_mo.tl` applies them to a MuData."""
