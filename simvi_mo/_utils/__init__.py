"""Helpers that know nothing of modalities, tissues or fits."""
