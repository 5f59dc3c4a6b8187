"""Values, niches and the neighbour graph on the tissue."""

from __future__ import annotations

from collections.abc import Hashable, Mapping

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection

from simvi_mo.data.access import Data, coordinates, obs_keys
from simvi_mo.data.slots import read_fit, read_graph
from simvi_mo.data.spatialdata import takes_spatialdata
from simvi_mo.errors import not_found
from simvi_mo.pl.colouring import Categories, Color, cell_values, colouring_of
from simvi_mo.pl.mosaic import Mosaic, Sections, scale_bar
from simvi_mo.pl.style import BLUE, NICHE_PALETTE, literal, one_panel
from simvi_mo.pl.units import length_unit
from simvi_mo.tl.description import place_names


@takes_spatialdata
def tissue(
    data: Data,
    color: Color,
    *,
    sections: Sections = None,
    diverging: bool | None = None,
    fit_key: str | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Colour the cells in place, with the sections side by side at one scale.

    Above 50,000 cells, each pixel shows the mean of its few cells, or the label of one of them. The scale bar is in
    ``uns["spatial_unit"]``, such as ``"µm"``, or without that in coordinate units.

    Parameters
    ----------
    data
        A fitted MuData or AnnData.
    color
        An obs column, a Series by cell name, or an array with a value per cell.
    sections
        Values of the fit's `library_key`. By default, the first 24.
    diverging
        Whether to centre the scale on zero. By default, it is if the values have both signs.
    fit_key
        The `key_added` of the fit.
    ax
        Where to draw. By default, in a new figure.

    Examples
    --------
    >>> ax = smo.pl.tissue(mdata, "cell_type")
    """
    values = cell_values(data, color)
    title = "" if values.name is None else literal(values.name, 60)
    return Mosaic.of(data, sections, fit_key).draw({title: colouring_of(values, diverging=diverging)}, ax)[1][0]


@takes_spatialdata
def niches(
    data: Data, key: str = "niche", *, sections: Sections = None, fit_key: str | None = None, ax: Axes | None = None
) -> Axes:
    """Draw the niches that `tl.niches` wrote to ``obs[key]``, with their names from `tl.describe` in the legend.

    Parameters
    ----------
    data, sections, fit_key, ax
        As in `tissue`.
    key
        The obs column of niches.

    Examples
    --------
    >>> ax = smo.pl.niches(mdata)
    """
    if key not in obs_keys(data):
        raise not_found(key, "obs", obs_keys(data), "Run smo.tl.niches(data) first.")
    return draw_niches(data, key, place_names(data, key, fit_key), sections, fit_key, ax)


def draw_niches(
    data: Data, key: str, names: Mapping[Hashable, str], sections: Sections, fit_key: str | None, ax: Axes | None
) -> Axes:
    mosaic, colouring = Mosaic.of(data, sections, fit_key), Categories.of(cell_values(data, key), names, NICHE_PALETTE)
    return mosaic.draw({literal(key, 60): colouring}, ax)[1][0]


@takes_spatialdata
def graph(
    data: Data, *, section: str | None = None, max_cells: int = 1500, fit_key: str | None = None, ax: Axes | None = None
) -> Axes:
    """Draw the neighbour graph of one section, to check that no edge crosses a gap or links two slides.

    Parameters
    ----------
    data, fit_key, ax
        As in `tissue`.
    section
        By default, the first.
    max_cells
        Of a larger section, a square of this many cells around its middle is drawn.

    Examples
    --------
    >>> ax = smo.pl.graph(mdata, max_cells=200)
    """
    fitted = read_fit(data, fit_key)
    library, xy = fitted.library, coordinates(data, fitted.keys.spatial_key)[:, :2]
    section = library[~np.isnan(xy[:, 0])].dropna()[0] if section is None else str(section)
    members = Mosaic.of(data, section, fit_key).cells
    shown = members[np.argsort(np.abs(xy[members] - np.median(xy[members], 0)).max(1))[:max_cells]]
    edges = read_graph(data, fit_key)[shown].tocoo()

    ax = one_panel(ax, (5.5, 5.5))
    ax.scatter(xy[shown, 0], xy[shown, 1], 5, BLUE, linewidths=0, zorder=2, rasterized=True)
    lines = np.stack([xy[shown[edges.row]], xy[edges.col]], axis=1)
    links = LineCollection(list(lines), colors="#777777", linewidths=0.35, zorder=1, rasterized=True)
    ax.add_collection(links, autolim=False)
    where = f" of {literal(section)}" if len(library.categories) > 1 else ""
    ax.set_title(f"Neighbour graph{where} ({len(shown):,} of {len(members):,} drawn)", fontsize=11)
    ax.set_aspect("equal")
    ax.set_axis_off()
    scale_bar(ax, length_unit(data, fitted.keys.spatial_key))
    return ax
