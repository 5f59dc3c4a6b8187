"""Where cells are and which sample they come from, read and checked once."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from operator import call
from typing import Any

import numpy as np
import pandas as pd

from simvi_mo._utils.arrays import cross
from simvi_mo._utils.threads import all_in_threads
from simvi_mo.config import Config
from simvi_mo.data import access, graph
from simvi_mo.data.frames import require_one_frame
from simvi_mo.data.record import Keys
from simvi_mo.data.tiles import cut_tiles
from simvi_mo.errors import InputError

UNLABELLED = "(none)"


@dataclass(frozen=True)
class Layout:
    keys: Keys
    library: pd.Categorical
    batch: pd.Categorical
    label: pd.Categorical
    neighbours: graph.Neighbours
    tile: np.ndarray
    xy: np.ndarray | None
    #: Counts of cells that are treated specially, by reason.
    set_aside: dict[str, int]

    @classmethod
    def read(cls, data: access.Data, keys: Keys, config: Config) -> Layout:
        if any(adata.is_view and adata.isbacked for adata in access.modalities_of(data).values()):
            raise InputError("A subset of a backed object cannot hold results. Load it with .to_memory() first.")
        library = access.categories(data, keys.library_key)
        # Sections are processed apart, so they are the batches unless the user says otherwise.
        batch = access.categories(data, keys.batch_key or keys.library_key)
        no_labels = pd.Categorical.from_codes(np.full(data.n_obs, -1), pd.Index([], dtype=object))
        label = access.categories(data, keys.labels_key) if keys.labels_key else no_labels
        for key, values in ((keys.library_key, library), (keys.batch_key, batch), (keys.labels_key, label)):
            if key and len(values.categories) > max(data.n_obs / 5, 10):
                raise InputError(f"obs[{key!r}] has {len(values.categories):,} values. Name a column of categories.")
        set_aside = {"cells without a library": int(library.isna().sum())}
        if keys.labels_key:
            set_aside["cells without a label"] = int(label.isna().sum())
        if keys.batch_key:
            set_aside["cells without a batch"] = int(batch.isna().sum())
        if batch.isna().any():
            batch = batch.set_categories(batch.categories.union([UNLABELLED], sort=False)).fillna(UNLABELLED)

        xy = None
        if not keys.graph_key or access.has_obsm(data, keys.spatial_key):
            xy = access.coordinates(data, keys.spatial_key)
            located = ~np.isnan(xy[:, 0])
            places = pd.DataFrame(xy[located]).assign(library=library.codes[located])
            set_aside["cells without coordinates"] = int((~located).sum())
            set_aside["cells at the position of another"] = int(places.duplicated().sum())
        given = graph.from_graph(access.pairwise(data, keys.graph_key), library.codes) if keys.graph_key else None
        # Each builds a tree of the positions, on one core.
        steps: list[Callable[[], Any]] = [partial(cut_tiles, xy, given and given.graph, library.codes)]
        if xy is not None and not config.one_tissue:
            steps.append(partial(require_one_frame, data, xy, library.codes, given and given.graph))
        tile = all_in_threads(call, steps)[0]
        if given:
            neighbours = given
        else:
            assert xy is not None
            neighbours = graph.from_coordinates(xy, library.codes, config.graph, config.n_neighbors, config.radius)
        if not neighbours.graph.nnz:
            raise InputError(
                "No cell has a neighbour. Check the coordinates, library_key (--library-key), and any radius or graph."
            )
        set_aside["cells without neighbours"] = int((neighbours.nearest[:, 0] < 0).sum())
        return cls(keys, library, batch, label, neighbours, tile, xy, set_aside)

    def strata(self, group: np.ndarray) -> np.ndarray:
        """Number the sets of cells within which a difference may be called spatial."""
        return cross(self.library.codes, self.batch.codes, self.label.codes, group)
