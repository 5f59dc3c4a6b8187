"""Peaks, motifs, genes and the tests on them, on arrays and sequences only. `simvi_mo.tl` applies them to a MuData."""
