"""Where simulated cells lie, what they are, and what surrounds them. Lengths are in cell spacings."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.spatial import KDTree

CELL_TYPES = ["epithelial", "progenitor", "fibroblast", "endothelial", "macrophage", "lymphocyte"]
REGIONS = ["core", "inner", "outer", "rim"]
CAUSES = ["field", "vessel", "contact", "chromatin"]
N_PROGRAMS = 3
_CLONE_PARENT, _SENDER = CELL_TYPES.index("epithelial"), CELL_TYPES.index("macrophage")
_CLONE_SHARE = 0.07
_TYPES_BY_REGION = np.array(
    [
        [0.62, 0.08, 0.06, 0.08, 0.10, 0.06],
        [0.08, 0.52, 0.06, 0.18, 0.10, 0.06],
        [0.06, 0.06, 0.58, 0.12, 0.10, 0.08],
        [0.06, 0.06, 0.08, 0.14, 0.10, 0.56],
    ]
)


@dataclass
class Tissue:
    """One row per cell. Labels are integer codes."""

    xy: np.ndarray
    section: np.ndarray
    region: np.ndarray
    cell_type: np.ndarray
    is_clone: np.ndarray
    programs: np.ndarray
    causes: np.ndarray
    drift: np.ndarray
    nearest: np.ndarray

    @property
    def intrinsic(self) -> np.ndarray:
        """All that a cell is: its type, its programs, and whether it belongs to the clone."""
        columns = [np.eye(len(CELL_TYPES), dtype=np.float32)[self.cell_type], self.programs]
        return np.column_stack([*columns, self.is_clone] if self.is_clone.any() else columns)


def grow_tissue(rng: np.random.Generator, n_cells: int, n_sections: int, *, patchy: bool, clone: bool) -> Tissue:
    """Grow sections of equal size. The clone lies in the first."""
    sections = []
    for index, rows in enumerate(np.array_split(np.arange(n_cells), n_sections)):
        section = _grow_section(rng, len(rows), patchy=patchy, clone=clone and index == 0)
        section.section += index
        section.nearest += rows[0]
        sections.append(vars(section))
    return Tissue(**{name: np.concatenate([section[name] for section in sections]) for name in sections[0]})


def _grow_section(rng: np.random.Generator, n_cells: int, *, patchy: bool, clone: bool) -> Tissue:
    xy, relative_radius = _scatter(rng, n_cells)
    region = np.digitize(relative_radius + 0.02 * _smooth_field(rng, xy, 25), [0.46, 0.67, 0.85])
    preference = np.log(_TYPES_BY_REGION)[region] + rng.gumbel(size=(n_cells, len(CELL_TYPES)))
    if patchy:
        preference += 3 * np.column_stack([_smooth_field(rng, xy, 18) for _ in CELL_TYPES])
    cell_type = preference.argmax(1)

    is_clone = np.zeros(n_cells, bool)
    if clone:
        founder = xy[np.abs(relative_radius - 0.65).argmin()]
        territory = np.linalg.norm(xy - founder, axis=1).argsort()[: max(1, round(_CLONE_SHARE * n_cells))]
        is_clone[territory] = True
        cell_type[territory] = _CLONE_PARENT

    distances, neighbours = (found[:, 1:] for found in KDTree(xy).query(xy, 9))
    contact = (np.exp(-distances / 1.5) * (cell_type[neighbours] == _SENDER)).sum(1)
    causes = np.column_stack([_smooth_field(rng, xy, 45), _near_vessel(rng, xy), contact, _smooth_field(rng, xy, 35)])
    return Tissue(
        xy=xy - xy.min(0),
        section=np.zeros(n_cells, int),
        region=region,
        cell_type=cell_type,
        is_clone=is_clone,
        programs=rng.standard_normal((n_cells, N_PROGRAMS), np.float32),
        causes=_standardise(np.clip(_standardise(causes), -3, 3)).astype(np.float32),
        drift=_standardise(_smooth_field(rng, xy, 4 * np.sqrt(n_cells))),
        nearest=neighbours[:, :3],
    )


def _scatter(rng: np.random.Generator, n_cells: int) -> tuple[np.ndarray, np.ndarray]:
    """Thin a jittered sunflower lattice, more in some places than in others, and cut a lumen out of it."""
    site = np.arange(int(1.25 * n_cells) + 5) + 0.5
    relative_radius, angle = np.sqrt(site / len(site)), site * np.pi * (3 - np.sqrt(5))
    radius = np.sqrt(n_cells / np.pi)
    outline = radius * (1 + 0.07 * np.sin(3 * angle + rng.uniform(0, 2 * np.pi)))
    xy = (relative_radius * outline)[:, None] * np.column_stack([1.15 * np.cos(angle), np.sin(angle) / 1.15])
    xy += rng.normal(0, 0.18, xy.shape)
    priority = _smooth_field(rng, xy, 30) + rng.logistic(size=len(xy))
    priority[np.linalg.norm(xy - radius * np.array([0.5, 0.2]), axis=1) < 0.17 * radius] = -np.inf
    kept = rng.permutation(np.argsort(-priority)[:n_cells])
    return xy[kept], relative_radius[kept]


def _smooth_field(rng: np.random.Generator, xy: np.ndarray, wavelength: float) -> np.ndarray:
    """Sum random plane waves into a field of unit variance."""
    n_waves = 16
    waves = rng.normal(0, 2 * np.pi / wavelength / np.sqrt(2), (n_waves, 2))
    field = np.zeros(len(xy))
    for wave, phase in zip(waves, rng.uniform(0, 2 * np.pi, n_waves), strict=True):
        field += np.cos(xy @ wave + phase)
    return field * np.sqrt(2 / n_waves)


def _near_vessel(rng: np.random.Generator, xy: np.ndarray) -> np.ndarray:
    """Decay with the distance to the closest of a set of winding vessels."""
    gap, angle = 32, rng.uniform(0, np.pi)
    along, across = xy @ [np.cos(angle), np.sin(angle)], xy @ [-np.sin(angle), np.cos(angle)]
    offset = across - 4 * np.sin(along / 7 + rng.uniform(0, 2 * np.pi)) + rng.uniform(-4, 4)
    return np.exp(-np.abs((offset + gap / 2) % gap - gap / 2) / 5)


def _standardise(values: np.ndarray) -> np.ndarray:
    return (values - values.mean(0)) / np.maximum(values.std(0), 1e-9)


def labels(codes: np.ndarray, names: list[str]) -> pd.Categorical:
    return pd.Categorical.from_codes(codes, names).remove_unused_categories()
