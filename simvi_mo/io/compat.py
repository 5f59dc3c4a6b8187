"""Differences between the supported versions of mudata."""

from contextlib import AbstractContextManager, nullcontext

import mudata


def without_pulling() -> AbstractContextManager:
    """Keep mudata 0.3 from copying the modalities' columns to the top level, and from warning that 0.4 does not."""
    return mudata.set_options(pull_on_update=False) if hasattr(mudata, "set_options") else nullcontext()
