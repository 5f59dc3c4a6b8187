"""Which cells train, which are held out, and what each step sees. All of it follows from the seed."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from simvi_mo.config import Config

#: The network does not grow with the cells, so beyond 20,000 of them further steps gain little.
_AUTO_EPOCHS, _MIN_STEPS, _MAX_STEPS = 5, 200, 400
_MAX_VALIDATION_CELLS = 2000
#: Targets of more cells than hold this many values are not loaded.
_MAX_TARGET_VALUES = 100_000_000


@dataclass
class Plan:
    config: Config
    seed: int
    n_steps: int
    training_tiles: list[np.ndarray]
    validation_tiles: list[np.ndarray]

    @classmethod
    def make(cls, tile: np.ndarray, usable: np.ndarray, values_per_cell: float, config: Config, seed: int) -> Plan:
        rows = np.flatnonzero(usable)
        rows = rows[np.argsort(tile[rows], kind="stable")]
        tiles = np.split(rows, np.flatnonzero(np.diff(tile[rows])) + 1)
        tiles = [tiles[index] for index in np.random.default_rng(seed).permutation(len(tiles))]
        n_held_out = int(len(tiles) * min(config.validation_share, _MAX_VALIDATION_CELLS / len(rows)))
        n_cells = sum(map(len, tiles[n_held_out:]))
        if config.epochs is None:
            n_steps = int(np.clip(_AUTO_EPOCHS * n_cells / config.batch_size, _MIN_STEPS, _MAX_STEPS))
        else:
            n_steps = config.epochs * -(-n_cells // config.batch_size)
        n_loaded = min(n_steps * config.batch_size, _MAX_TARGET_VALUES / values_per_cell)
        n_training = int(np.ceil((len(tiles) - n_held_out) * min(n_loaded / n_cells, 1)))
        return cls(config, seed, n_steps, tiles[n_held_out : n_held_out + n_training], tiles[:n_held_out])

    @cached_property
    def loaded_cells(self) -> np.ndarray:
        return np.sort(np.concatenate(self.training_tiles + self.validation_tiles))

    def cells(self, step: int) -> np.ndarray:
        """Give a step's cells: a run through one epoch's shuffled tiles."""
        epoch, position = divmod(step, self._steps_per_epoch)
        order = np.random.default_rng([self.seed, epoch]).permutation(len(self.training_tiles))
        first, last = (len(order) * at // self._steps_per_epoch for at in (position, position + 1))
        return np.concatenate([self.training_tiles[index] for index in order[first:last]])

    def learning_rate(self, done: float) -> float:
        if self.config.schedule == "constant":
            return self.config.learning_rate
        return self.config.learning_rate * min(0.05 + done / 0.1, 0.5 + 0.5 * np.cos(np.pi * done))

    def ramp(self, done: float) -> float:
        return min(done / self.config.anneal_share, 1.0) if self.config.anneal_share else 1.0

    def permutation_rate(self, done: float) -> float:
        return self.config.permutation_rate if done < self.config.pretrain_share else 0.0

    @cached_property
    def _steps_per_epoch(self) -> int:
        n_steps = round(sum(map(len, self.training_tiles)) / self.config.batch_size)
        return int(np.clip(n_steps, 1, len(self.training_tiles)))
