"""Read a MuData: align its cells, choose plugins, build the graph and tiles, and keep a fit's slots."""
