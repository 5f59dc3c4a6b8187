"""The cells that the search draws, and as many features' values and effects on them as the file has room for."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import zip_longest
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.colors import Colormap, to_hex

from simvi_mo.errors import InputError
from simvi_mo.pl.colouring import DIVERGING, NO_VALUE, SEQUENTIAL, SET_APART, Categories, Scale
from simvi_mo.pl.mosaic import Mosaic
from simvi_mo.pl.style import BLUE, CALLS, NICHE_PALETTE, ORANGE, PALETTE
from simvi_mo.report.analysis import Analysis
from simvi_mo.report.packing import Blobs, Packed
from simvi_mo.tl.outcomes import choose_outcome

#: Cells × features that are mapped. They take 1 to 2 bytes each, so about as many fill the file.
_MAX_VALUES = 10_000_000
#: However few the cells, a feature's maps take a millisecond or two to make.
_MAX_FEATURES = 2500
#: Fewer cells would blur the tissue, and more would make a browser slow to redraw.
_MIN_CELLS, _MAX_CELLS = 20_000, 100_000
#: Shades of a colour scale: more than the eye tells apart, and odd, so that one is zero.
_N_SHADES = 63
#: More sections than this are too small side by side, so the maps open on the first.
_SECTIONS_AT_ONCE = 4


class Maps:
    def __init__(self, analysis: Analysis, blobs: Blobs) -> None:
        self.analysis, self.blobs = analysis, blobs
        self.mosaic = Mosaic.of(analysis.data, None, analysis.fit_key, max_sections=None)
        n_features = sum(len(effects.features) for effects in analysis.effects.values())
        count = np.clip(_MAX_VALUES // max(n_features, 1), _MIN_CELLS, _MAX_CELLS)
        # A mosaic's cells are in random order. Sorted by type, their values compress better.
        sample = np.argsort(analysis.cell_types.array.codes[self.mosaic.cells[:count]], kind="stable")
        self.rows, self.xy = self.mosaic.cells[sample], self.mosaic.xy[sample]
        self.mapped: dict[str, list[Packed]] = {name: [] for name in analysis.tables}

    def cells(self) -> Packed:
        analysis, blobs = self.analysis, self.blobs
        x, y = (self.xy - self.xy.min(0)).T.astype(np.float32)
        sections = pd.Series(analysis.fit.library[self.rows])
        labels = [self._labels("Cell types", analysis.cell_types, PALETTE)]
        if analysis.named_niches is not None:
            labels.append(self._labels("Niches", analysis.named_niches, NICHE_PALETTE))
        return {
            "x": blobs.add(x),
            "y": blobs.add(y),
            "spacing": self.mosaic.spacing * np.sqrt(len(self.mosaic.cells) / len(self.rows)),
            "unit": self.mosaic.unit,
            "section": {"header": "Section"} | blobs.add_column(sections),
            "first_section": -1 if sections.nunique() <= _SECTIONS_AT_ONCE else 0,
            "captions": [[name, *(place - self.xy.min(0)).tolist()] for name, place in self.mosaic.captions.items()],
            "labels": labels,
            "pair_colours": [BLUE, ORANGE],
            "amounts": _shades(SEQUENTIAL),
            "effects": _shades(DIVERGING),
            "apart": [["no value", NO_VALUE], [CALLS["confounded"].words, SET_APART]],
        }

    def add_features(self, wanted: Mapping[str, Sequence[Any]], max_size: int) -> None:
        """Take each outcome's `wanted` features in turn, until the blobs would pass `max_size`."""
        turns = (name for names in zip_longest(*([name] * len(own) for name, own in wanted.items())) for name in names)
        order = [name for name in turns if name is not None][: min(_MAX_VALUES // len(self.rows), _MAX_FEATURES)]
        sources = {name: self._of_outcome(name, own[: order.count(name)]) for name, own in wanted.items()}
        for name in order:
            if self.blobs.size + 3 * len(self.rows) > max_size:
                break
            self.mapped[name].append(next(sources[name]))

    def outcomes(self) -> list[Packed]:
        analysis, packed = self.analysis, []
        for name, maps in self.mapped.items():
            own: Packed = {
                "name": name,
                "maps": maps,
                "unmapped": f"Its maps are not in this file. {self._how_to_draw(name)}",
            }
            if effects := analysis.effects.get(name):
                own |= {"unit": analysis.unit(name), "types": self.blobs.add_column(effects.cell_types.iloc[self.rows])}
                own["flagged"] = self.blobs.add(effects.flagged.to_numpy(np.uint8)[self.rows])
            packed.append(own)
        return packed

    def coverage(self) -> Iterator[str]:
        """Say what the maps leave out."""
        analysis = self.analysis
        if len(self.rows) < len(self.mosaic.cells):
            yield (
                f"These maps show a random {len(self.rows):,} of {len(self.mosaic.cells):,} {analysis.noun}. The "
                "tests and the figures below are not thinned."
            )
        for name, maps in self.mapped.items():
            if len(maps) < (n_features := len(analysis.tables[name].table)):
                yield (
                    f"{name}: all {n_features:,} features can be looked up, and the {len(maps):,} strongest have "
                    f"maps. {self._how_to_draw(name)}"
                )

    def _how_to_draw(self, name: str) -> str:
        saved = f"effects_{self.analysis.stems[name]}{self.analysis.bundle_suffix}.safetensors"
        return "In Python, smo.pl.effect(data, effects, feature) draws any feature" + self.analysis.say(
            ".", f", given the annotated file and smo.load_effects('{saved}')."
        )

    def _labels(self, header: str, labels: pd.Series, palette: Sequence[str]) -> Packed:
        colours = Categories.of(labels, palette=palette).colours[self.rows]
        drawn = labels.iloc[self.rows].reset_index(drop=True)
        firsts = drawn.dropna().drop_duplicates().sort_values().index
        return {"header": header, "colours": list(map(to_hex, colours[firsts]))} | self.blobs.add_column(drawn)

    def _of_outcome(self, name: str, features: Sequence[Any]) -> Iterator[Packed]:
        effects = self.analysis.effects[name]
        flagged, measured = effects.flagged.to_numpy()[self.rows], self._measured(name, features)
        values = effects.values(features, self.rows).to_numpy()
        for at, feature in enumerate(features):
            own = None if measured is None else measured[:, at].copy()
            scales = [Scale.of_effect(values[:, at], flagged, own), *([] if own is None else [Scale.of(own)])]
            limits = [[float(f"{end:.3g}") for end in scale.limits] for scale in scales]
            codes = self.blobs.add(np.concatenate([_codes(scale) for scale in scales]))
            yield {"name": str(feature), "codes": codes} | dict(zip(("effect", "measured"), limits, strict=False))

    def _measured(self, name: str, features: Sequence[Any]) -> np.ndarray | None:
        """Give None if the outcome's values are no longer at hand."""
        analysis = self.analysis
        with suppress(InputError):
            if (outcome := analysis.outcome(name)) is not None:
                return (
                    choose_outcome(analysis.data, outcome, analysis.fit, None, features)
                    .outcome.placed(self.rows)
                    .load()
                )
        return None


def _shades(colours: Colormap) -> list[str]:
    return [to_hex(colour) for colour in colours(np.linspace(0, 1, _N_SHADES))]


def _codes(scale: Scale) -> np.ndarray:
    """Give each cell's shade or, for no value, the number after the last."""
    low, high = scale.limits
    shades = np.round(((scale.values - low) / (high - low)).clip(0, 1) * (_N_SHADES - 1))
    return np.nan_to_num(shades, nan=_N_SHADES).astype(np.uint8)
