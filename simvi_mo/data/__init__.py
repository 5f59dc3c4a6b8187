"""Align cells across modalities, validate them, build the graph and cut tiles."""
