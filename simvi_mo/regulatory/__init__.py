"""Peaks, sequences, motifs and genes, without a MuData. `simvi_mo.tl` applies them to one."""
