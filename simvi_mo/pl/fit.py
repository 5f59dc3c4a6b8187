"""How training went, and the embeddings that it gave."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Literal

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from simvi_mo._utils.arrays import subsample
from simvi_mo.data.access import Data, has_obsm, obsm_values
from simvi_mo.data.slots import effective_key, read_fit, slot_name
from simvi_mo.data.spatialdata import takes_spatialdata
from simvi_mo.errors import not_found
from simvi_mo.pl.colouring import Color, cell_values, colouring_of
from simvi_mo.pl.style import BLUE, GREEN, ORANGE, Panels, literal, panels

if TYPE_CHECKING:
    from simvi_mo.fitting import Model

_METHODS = {"tsne": "t-SNE", "pca": "PCA"}


def training(fitted: Model | Data, *, fit_key: str | None = None, ax: Panels = None) -> Figure:
    """Draw the reconstruction loss on training and held-out cells, beside the terms that restrain the embeddings.

    Parameters
    ----------
    fitted
        A model, or the data that it annotated.
    fit_key
        The `key_added` of the fit.
    ax
        Two axes.

    Examples
    --------
    >>> figure = smo.pl.training(model)
    """
    history = fitted.history if hasattr(fitted, "history") else read_fit(fitted, fit_key).record.history
    losses = {"training": ("training cells", BLUE, "o-"), "validation": ("held-out cells", ORANGE, "s--")}
    restraints = {
        "intrinsic_kl": ("KL divergence, intrinsic", BLUE, "o-"),
        "spatial_kl": ("KL divergence, spatial", ORANGE, "s--"),
        "penalty": ("independence penalty", GREEN, "^:"),
    }
    figure, axes = panels(ax, 2, 2, (4.6, 3.2))
    for each, curves, title in zip(axes, (losses, restraints), ("Reconstruction loss", "Regularisation"), strict=True):
        for column, (label, colour, line) in curves.items():
            each.plot(history["step"], history[column], line, color=colour, label=label, markersize=4)
        each.set(xlabel="training step", ylabel="loss per cell")
        each.set_title(title, fontsize=11)
        each.legend(frameon=False, fontsize=9)
    return figure


@takes_spatialdata
def embedding(
    data: Data,
    basis: str = "intrinsic",
    color: Color | Sequence[Color] | None = None,
    *,
    method: Literal["tsne", "pca"] = "tsne",
    max_cells: int = 3000,
    fit_key: str | None = None,
    seed: int = 0,
    ax: Panels = None,
) -> Figure:
    """Draw a sample of the cells in two dimensions, with a panel for each colouring.

    Parameters
    ----------
    data
        A fitted MuData or AnnData.
    basis
        ``"intrinsic"``, ``"spatial"``, ``"niche"``, or any other obsm key. One with two columns, such as ``"X_umap"``,
        is drawn as it is.
    color
        One or a list of: an obs column, a Series by cell name, or an array. By default, the fit's identity groups.
    method
        How to reduce the embedding.
    max_cells, seed
        The size and seed of the sample.
    fit_key
        The `key_added` of the fit.
    ax
        An Axes for each colouring.

    Examples
    --------
    >>> figure = smo.pl.embedding(mdata, "spatial", "cell_type", method="pca")
    """
    from sklearn.decomposition import PCA
    from sklearn.manifold import TSNE

    if method not in _METHODS:
        raise not_found(method, "the methods", _METHODS)
    key = slot_name(f"X_{basis}", effective_key(data, fit_key))
    key = key if has_obsm(data, key) else basis
    points = obsm_values(data, key, "Run smo.fit(data) first.")
    if color is None:
        color = pd.Series(read_fit(data, fit_key).group, data.obs_names, "category", "identity group")
    columns = [cell_values(data, each) for each in (color if isinstance(color, list | tuple) else [color])]

    cells = np.random.default_rng(seed).permutation(
        subsample(np.flatnonzero(np.isfinite(points).all(1)), max_cells, seed)
    )
    xy, reduced = points[cells], points.shape[1] > 2
    if reduced and method == "tsne" and np.ptp(xy, axis=0).any():
        xy = TSNE(perplexity=min(30, len(cells) / 4), max_iter=400, angle=0.8, random_state=seed).fit_transform(xy)
    elif reduced and np.ptp(xy, axis=0).any():
        xy = PCA(2, random_state=seed).fit_transform(xy)
    figure, axes = panels(ax, len(columns), 2, (6, 4.4))
    for each, values in zip(axes, columns, strict=True):
        colouring = colouring_of(values)
        size = np.clip(20_000 / len(cells), 1, 20)
        each.scatter(xy[:, 0], xy[:, -1], size, colouring.of_cells(cells), linewidths=0, rasterized=True)
        colouring.explain(each)
        by = "" if values.name is None else f" by {literal(values.name)}"
        each.set_title(f"{f'{basis.capitalize()} embedding' if key != basis else literal(key)}{by}", fontsize=11)
        axis = f"{_METHODS[method]} " if reduced else ""
        each.set(xticks=[], yticks=[], xlabel=f"{axis}1", ylabel=f"{axis}2")
    return figure
