"""One check for each promise of the modality contract."""

from __future__ import annotations

import traceback
from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from anndata import AnnData
from scipy import sparse

from simvi_mo._utils.archives import read_archive, write_archive
from simvi_mo._utils.matrices import dense
from simvi_mo._utils.torch_defaults import plain_torch
from simvi_mo.plugin import lifecycle
from simvi_mo.plugin.contract import Modality
from simvi_mo.testing.harness import (
    Probe,
    converted,
    fitted_copy,
    global_random_state,
    matrices_of,
    methods_of,
    outputs_of,
    own_random_state,
    require,
    require_finite,
    require_same,
    sample_of,
    stored_state,
)

_LEARNING_STEPS = 60


@dataclass(frozen=True)
class Check:
    """One named check. ``check(modality, adata)`` raises AssertionError if the modality fails it.

    Parameters
    ----------
    name
        The promise that it checks, with which its messages start.
    run
        A function of an unfitted plugin and a sample of the cells.

    Examples
    --------
    >>> check = smo.testing.CHECKS[0]
    >>> check("protein", mdata["protein"])
    >>> isinstance(check, smo.testing.Check), check.name
    (True, 'shapes_are_right')
    """

    name: str
    run: Callable[[Modality, AnnData], None]

    def __call__(self, modality: Modality | str, adata: AnnData) -> None:
        unfitted = lifecycle.resolve(modality)
        unfitted.features, unfitted.state = [], {}
        sample = sample_of(unfitted, adata)
        try:
            with own_random_state(), plain_torch(), torch.enable_grad():
                self.run(unfitted, sample)
        except AssertionError as error:
            raise AssertionError(f"{self.name}: {error}") from error
        except Exception as error:
            place = traceback.extract_tb(error.__traceback__)[-1]
            raise AssertionError(f"{self.name}: {error!r} at {place.filename}:{place.lineno}") from error


CHECKS: list[Check] = []


def _check(run: Callable[[Modality, AnnData], None]) -> Callable[[Modality, AnnData], None]:
    CHECKS.append(Check(run.__name__, run))
    return run


@_check
def shapes_are_right(modality: Modality, adata: AnnData) -> None:
    fitted = fitted_copy(modality, adata)
    outputs = outputs_of(fitted, adata)
    for name, values in outputs.items():
        require(values.ndim == 2 and len(values) == adata.n_obs, f"{name} must be 2-D, with a row for each cell.")
    require("target['x']" in outputs, "target must have the key 'x'.")
    require(outputs["outcome"].shape == adata.shape, "outcome must have a column for each feature.")
    if scale := lifecycle.additive_scale_of(fitted, fitted.covariates(adata)):
        by_cell = all(each is None or np.shape(each) == (adata.n_obs,) for each in (scale.size, scale.offset))
        require(by_cell, "additive_scale's size and offset must be 1-D, with a number for each cell.")
    probe = Probe(fitted, adata)
    require(
        probe.log_prob().shape == (adata.n_obs,),
        "the decoder must return a distribution, or one log-probability for each cell.",
    )
    if "expected" in vars(type(fitted)):
        with torch.no_grad():
            expected = fitted.expected(probe.decoder, probe.hidden(), probe.target)
        require(expected.shape == adata.shape, "expected must have a row for each cell and a column for each feature.")


@_check
def input_is_untouched(modality: Modality, adata: AnnData) -> None:
    def contents() -> tuple[str, list[bytes]]:
        slots = [getattr(adata, slot) for slot in ("obs", "var", "obsm", "varm", "obsp", "layers", "uns")]
        layout = repr([list(adata.obs_names), list(adata.var_names), *map(list, slots)])
        return layout, [dense(matrix).tobytes() for matrix in matrices_of(adata).values()]

    before = contents()
    problem = "changed its input. Work on the copy that self.matrix gives."
    fitted = lifecycle.fit_modality(modality, adata, 0)
    require(contents() == before, f"validate or fit {problem}")
    for name, method in methods_of(fitted, adata).items():
        method()
        require(contents() == before, f"{name} {problem}")


@_check
def dense_equals_sparse(modality: Modality, adata: AnnData) -> None:
    expected = outputs_of(fitted_copy(modality, adata), adata)
    for storage, convert in {"dense": dense, "CSC": sparse.csc_matrix}.items():
        other = converted(adata, convert)
        found = outputs_of(fitted_copy(modality, other), other)
        require_same(found, expected, f"for {storage} input. Read values through self.matrix")


@_check
def rows_are_independent(modality: Modality, adata: AnnData) -> None:
    fitted = fitted_copy(modality, adata)
    network = Probe(fitted, adata)
    expected = outputs_of(fitted, adata) | network.outputs()
    order = np.random.default_rng(0).permutation(adata.n_obs)
    for what, rows in {"in another order": order, "in a subset": order[:7], "alone": order[:1]}.items():
        part = adata[rows].copy()
        network.load(fitted, part)
        found = outputs_of(fitted, part) | network.outputs()
        wanted = {name: values[rows] for name, values in expected.items()}
        require_same(found, wanted, f"for the same cells {what}. Learn statistics in fit, and keep them in state")


@_check
def new_data_does_not_refit(modality: Modality, adata: AnnData) -> None:
    old, new = adata[::2].copy(), adata[1::2].copy()
    fitted = fitted_copy(modality, old)
    untouched = deepcopy(fitted)
    fitted.validate(new.copy())
    outputs_of(fitted, new)
    require(stored_state(fitted) == stored_state(untouched), "state changed on new data. Write to it only in fit.")
    require_same(outputs_of(fitted, old), outputs_of(untouched, old), "after seeing new data. Learn only in fit")


@_check
def empty_cells_stay_finite(modality: Modality, adata: AnnData) -> None:
    filled = (np.arange(adata.n_obs) >= 3).astype(np.float32)
    emptied = converted(adata, lambda matrix: sparse.csr_matrix(dense(matrix) * filled[:, None]))
    require_finite(fitted_copy(modality, adata), emptied, "an empty cell")


@_check
def empty_features_stay_finite(modality: Modality, adata: AnnData) -> None:
    if adata.n_vars > 1:
        filled = (np.arange(adata.n_vars) > 0).astype(np.float32)
        emptied = converted(adata, lambda matrix: sparse.csr_matrix(dense(matrix) * filled))
        require_finite(fitted_copy(modality, sample_of(modality, emptied)), emptied, "a feature that is always zero")


@_check
def state_survives_saving(modality: Modality, adata: AnnData) -> None:
    fitted = fitted_copy(modality, adata)
    with TemporaryDirectory() as folder:
        write_archive(Path(folder) / "modality", "model", lifecycle.describe(fitted))
        restored = lifecycle.restore(read_archive(Path(folder) / "modality", "model"), "modality", modality)
    advice = "after saving and loading. Keep what fit learns in state"
    require_same(outputs_of(restored, adata), outputs_of(fitted, adata), advice)
    saved, loaded = Probe(fitted, adata), Probe(restored, adata, seed=1)
    loaded.load_state_dict(saved.state_dict())
    require_same(
        loaded.outputs(), saved.outputs(), "after saving and loading. Register tensors as parameters or buffers"
    )


@_check
def seeds_reproduce(modality: Modality, adata: AnnData) -> None:
    before = global_random_state()
    first, second = fitted_copy(modality, adata), fitted_copy(modality, adata)
    outputs = outputs_of(first, adata), outputs_of(second, adata)
    advice = "Draw from np.random.default_rng(seed)"
    require(global_random_state() == before, f"a global random state was used or reset. {advice}.")
    require_same(*outputs, f"between fits with one seed. {advice}")
    networks = Probe(first, adata).outputs(), Probe(first, adata).outputs()
    require_same(*networks, "between modules built with one torch seed. Initialise them with torch")


@_check
def likelihood_can_learn(modality: Modality, adata: AnnData) -> None:
    network = Probe(fitted_copy(modality, adata), adata)
    start = network.outputs()["log-probability"]
    optimiser = torch.optim.Adam(network.train().parameters(), 0.01)
    for _ in range(_LEARNING_STEPS):
        optimiser.zero_grad()
        log_prob = network.log_prob()
        require(log_prob.requires_grad, "the log-probability has no gradient. Compute it with torch, without detach.")
        (-log_prob.mean()).backward()
        optimiser.step()
    end = network.outputs()["log-probability"]
    require(end.mean() > start.mean(), f"training took the mean log-probability from {start.mean()} to {end.mean()}.")
    with torch.no_grad():
        gain = end - network.log_prob(network.hidden().roll(1, 0)).numpy()
    require(
        gain.mean() > 3 * gain.std() / np.sqrt(len(gain)),
        "a cell is no more likely under its own hidden state than under another's. "
        "encoder_input must tell cells apart, and the decoder must use hidden.",
    )
