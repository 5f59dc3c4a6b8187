"""Notice sections or fields of view that were stacked in one coordinate frame.

A label that marks slides overlaps itself in space, as cell types do. Two things set it apart: its name, or that
the file lists its cells in one run per value while each value spreads over the same ground.
"""

import re

import numpy as np
import pandas as pd
from scipy.spatial import KDTree

from simvi_mo.data.access import Data, modalities_of, obs_keys, rows_in
from simvi_mo.errors import InputError

_SLIDE_WORDS = re.compile(
    r"section|slide|slice|sample|fov|field.?of.?view|library(?!.?size)|batch|donor|patient|subject|animal|mouse"
    r"|replicate|specimen|puck|bregma|image|(?<![a-z])(roi|core|well|run|rep)(?![a-z])|orig.?ident"
)
_IDENTITY_WORDS = re.compile(r"type|clust|class|leiden|louvain|annot|label|lineage|state|phase|clone|ident$|niche")
_N_PROBES = 3000


def require_one_frame(data: Data, xy: np.ndarray, library: np.ndarray) -> None:
    """Raise `InputError` if an obs column looks like slides that overlap within a library."""
    located = np.flatnonzero(np.isfinite(xy).all(1) & (library >= 0))
    if len(located) < 20:
        return
    probes = np.arange(len(located))[:: len(located) // _N_PROBES + 1]
    # An extra axis keeps libraries apart.
    points = np.column_stack([xy[located], library[located] * 2.0 * np.ptp(xy[located], axis=0).max()])
    neighbours = KDTree(points, balanced_tree=False).query(points[probes], 7)[1][:, 1:]
    suspects = []
    for key, codes in _label_columns(data):
        codes = codes[located]
        sizes = np.bincount(codes + 1)[1:]
        if (sizes > 0).sum() < 2 or np.median(sizes[sizes > 0]) < 10:
            continue
        own, others = codes[probes, None], codes[neighbours]
        mixing = np.mean((own != others) & (own >= 0) & (others >= 0)) / (1 - np.sum((sizes / sizes.sum()) ** 2))
        name = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", key).lower()
        named = bool(_SLIDE_WORDS.search(name))
        in_runs = np.count_nonzero(np.diff(codes)) < 2 * len(sizes)
        if named and not _IDENTITY_WORDS.search(name.replace("ident", "")):
            # Fields of view that only touch mix along their borders.
            overlapping = mixing > 0.3
        else:
            overlapping = mixing > 0.5 and in_runs and not _IDENTITY_WORDS.search(name)
        if overlapping:
            suspects.append((named, len(sizes), key))
    if suspects:
        _, n_values, key = max(suspects)
        raise InputError(
            f"The {n_values} values of obs[{key!r}] overlap in space, so they look like separate sections in one "
            f"coordinate frame, and a graph would link them. Pass library_key={key!r} (--library-key {key}). "
            "If this really is one tissue, pass config=smo.Config(one_tissue=True) (--one-tissue)."
        )


def _label_columns(data: Data) -> list[tuple[str, np.ndarray]]:
    found = []
    for key in obs_keys(data):
        if key in data.obs:
            found.append((str(key), pd.factorize(data.obs[key])[0]))
            continue
        name = next(name for name, adata in modalities_of(data).items() if key in adata.obs)
        codes = pd.factorize(modalities_of(data)[name].obs[key])[0]
        found.append((str(key), np.append(codes, -1)[rows_in(data, name)]))
    return [(key, codes) for key, codes in found if codes.max() < len(codes) / 10]
