"""Check each sample, and load several, or parts of them, as one object."""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Sequence

import numpy as np
import pandas as pd

from simvi_mo._utils.arrays import cross
from simvi_mo.cli.options import for_fit
from simvi_mo.cli.results import check_options
from simvi_mo.config import resolve_config
from simvi_mo.data import access
from simvi_mo.data.access import SAMPLE, Data
from simvi_mo.data.frames import require_one_frame
from simvi_mo.data.record import Keys, Settings
from simvi_mo.data.tiles import TILE_SIZE, cut_tiles
from simvi_mo.errors import InputError, not_found
from simvi_mo.fitting.sources import choose_sources
from simvi_mo.io.compat import without_pulling
from simvi_mo.io.joining import Contents, Panel, join
from simvi_mo.io.samples import Sample, require_positions

#: The column of libraries where a sample holds several sections.
_SECTION = "sample_and_section"
#: In a patch this large, most cells have all their 60 neighbours. Smaller ones spread better over a section.
_PATCH_CELLS = 1024


def library_key(args: Namespace) -> str:
    return SAMPLE if args.library_key in (None, SAMPLE) else _SECTION


def survey(args: Namespace, sample: Sample) -> Contents | str:
    """Give what a sample holds, or why it cannot be used."""
    try:
        with sample.named_errors():
            data = _read(args, sample)
            contents = Contents.of(data)
            _check(_for_modalities(args, contents), sample.columns, data, Panel.of({sample.name: contents}))
    except InputError as error:
        return str(error)
    return contents


def patches(args: Namespace, quota: tuple[Sample, int]) -> Data:
    """Give about so many cells of a sample, in compact patches that are spread evenly over it."""
    sample, n_cells = quota
    with sample.named_errors():
        data = _read(args, sample)
    if n_cells >= data.n_obs:
        return data
    own_key = args.library_key if args.library_key in access.obs_keys(data) else None
    xy = access.coordinates(data, args.spatial_key or "spatial")
    tile = cut_tiles(xy, None, access.categories(data, own_key).codes)
    # A power of two of consecutive tiles is one box.
    patch = cross(tile >> int(np.log2(np.clip(n_cells, TILE_SIZE, _PATCH_CELLS) / TILE_SIZE)))
    step = (patch.max() + 1) / max(round((patch.max() + 1) * n_cells / data.n_obs), 1)
    first = np.random.default_rng([args.seed, *sample.name.encode()]).uniform(0, step)
    with without_pulling():
        return data[np.isin(patch, np.arange(first, patch.max() + 1, step).astype(int))].copy()


def load(args: Namespace, samples: Sequence[Sample], panel: Panel) -> Data:
    parts = []
    for sample in samples:
        with sample.named_errors():
            parts.append((sample.columns, _read(args, sample)))
    return joined(args, parts, panel)


def joined(args: Namespace, parts: list[tuple[pd.DataFrame, Data]], panel: Panel, *, marked: bool = True) -> Data:
    data = join(parts, panel, mark_unmeasured=marked)
    # A gap turns whole numbers into floats, and "1.0" would be another label than another bundle's "1".
    for key in filter(None, [args.labels_key, args.batch_key, args.library_key]):
        if access.obs_column(data, key).dtype.kind == "f":
            data.obs[key] = access.obs_column(data, key).convert_dtypes()
    if library_key(args) == _SECTION:
        sections = pd.Series(access.categories(data, args.library_key), data.obs_names).astype(object)
        data.obs[_SECTION] = pd.Categorical(data.obs[SAMPLE].astype(object) + ": " + sections)
    return data


def _read(args: Namespace, sample: Sample) -> Data:
    options = {name: getattr(args, name) for name in ("coordinate_columns", "decimal", "markers", "bin_size")}
    return sample.read(**options)


def _for_modalities(args: Namespace, contents: Contents) -> Namespace:
    """Leave out the options for modalities that only other samples have. The fit finds those that none has."""
    keys = {"", *(key or "rna" for key in contents.features)}
    by_key = {
        name: [each for each in getattr(args, name) if each.rpartition("=")[0] in keys]
        for name in ("modality", "layer")
    }
    return Namespace(**vars(args) | by_key | {"skip": [key for key in args.skip if key in keys], "niches": None})


def _check(args: Namespace, columns: pd.DataFrame, alone: Data, panel: Panel) -> None:
    """Refuse what the fit, or the steps after it, would refuse."""
    spatial_key = args.spatial_key or "spatial"
    require_positions(alone, spatial_key)
    for key in filter(None, [args.labels_key, args.batch_key, args.library_key]):
        if key not in columns and ":" not in key and key not in access.obs_keys(alone):
            remedy = "A table in the sheet's column labels_path can add it, with empty values where they are unknown."
            raise not_found(key, "the sheet or the sample's obs", [*columns, *access.obs_keys(alone)], remedy)
    data = joined(args, [(columns, alone)], panel)
    if not args.one_tissue:
        require_one_frame(
            data, access.coordinates(data, spatial_key), access.categories(data, library_key(args)).codes, None
        )
    # The columns of the sheet are constant here, and are checked on all samples together.
    own = {
        name: [key for key in getattr(args, name) or () if key not in columns] for name in ("covariates", "exposure")
    }
    check_options(data, Namespace(**vars(args) | own | {"genome": None, "gtf": None, "motifs": None}))
    settings = Settings(Keys(spatial_key), args.preset, resolve_config(args.preset, None), args.seed)
    for source in choose_sources(data, for_fit(data, args), settings)[0].values():
        source.measurements.validate()
