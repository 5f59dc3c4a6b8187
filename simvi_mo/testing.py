"""Checks that a modality plugin keeps the contract."""

from __future__ import annotations

import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from anndata import AnnData
from scipy import sparse
from torch import Tensor, nn

from simvi_mo.data.measurements import Measurements, as_tensor
from simvi_mo.errors import InputError
from simvi_mo.plugin import lifecycle
from simvi_mo.plugin.contract import Modality
from simvi_mo.plugin.decoders import cell_log_prob
from simvi_mo.plugin.matrices import dense
from simvi_mo.storage import pack, read_archive, write_archive

__all__ = ["CHECKS", "Check", "check_modality", "parametrize_checks"]

_MIN_CELLS, _MAX_CELLS, _N_HIDDEN, _LEARNING_STEPS = 20, 300, 16, 60

Outputs = dict[str, np.ndarray]


@dataclass(frozen=True)
class Check:
    """One named check. ``check(modality, adata)`` raises AssertionError if the modality fails it."""

    name: str
    run: Callable[[Modality, AnnData], None]

    def __call__(self, modality: Modality | str, adata: AnnData) -> None:
        unfitted = lifecycle.resolve(modality)
        unfitted.features, unfitted.state = [], {}
        sample = _sample(unfitted, adata)
        try:
            with _own_random_state(), torch.enable_grad():
                self.run(unfitted, sample)
        except AssertionError as error:
            raise AssertionError(f"{self.name}: {error}") from error
        except Exception as error:
            place = traceback.extract_tb(error.__traceback__)[-1]
            raise AssertionError(f"{self.name}: {error!r} at {place.filename}:{place.lineno}") from error


CHECKS: list[Check] = []


def check_modality(modality: Modality | str, adata: AnnData) -> None:
    """Run every check in `CHECKS` on a modality.

    Parameters
    ----------
    modality
        An instance, or the name of an installed modality. It is not changed.
    adata
        Typical data for it, with at least 20 cells. Up to 300 are used, and it is not changed.

    Raises
    ------
    AssertionError
        With a line for each failed check.
    """
    failures = []
    for check in CHECKS:
        try:
            check(modality, adata)
        except AssertionError as error:
            failures.append(str(error))
    if failures:
        raise AssertionError("\n- ".join([f"{len(failures)} of {len(CHECKS)} checks failed:", *failures]))


def parametrize_checks(test: Callable[..., None]) -> Callable[..., None]:
    """Make a pytest test run once for each check, which it takes as ``check``.

    Examples
    --------
    >>> @parametrize_checks
    ... def test_contract(check, adata):
    ...     check(MyModality(), adata)
    """
    import pytest

    return pytest.mark.parametrize("check", CHECKS, ids=[check.name for check in CHECKS])(test)


def _check(run: Callable[[Modality, AnnData], None]) -> Callable[[Modality, AnnData], None]:
    CHECKS.append(Check(run.__name__, run))
    return run


@_check
def shapes_are_right(modality: Modality, adata: AnnData) -> None:
    fitted = _fitted(modality, adata)
    outputs = _outputs(fitted, adata)
    for name, values in outputs.items():
        _require(values.ndim == 2 and len(values) == adata.n_obs, f"{name} must be 2-D, with a row for each cell.")
    _require("target['x']" in outputs, "target must have the key 'x'.")
    _require(outputs["outcome"].shape == adata.shape, "outcome must have a column for each feature.")
    _require(
        _Network(fitted, adata).log_prob().shape == (adata.n_obs,),
        "the decoder must return a distribution, or one log-probability for each cell.",
    )


@_check
def input_is_untouched(modality: Modality, adata: AnnData) -> None:
    def contents() -> tuple[str, list[bytes]]:
        slots = [getattr(adata, slot) for slot in ("obs", "var", "obsm", "varm", "obsp", "layers", "uns")]
        layout = repr([list(adata.obs_names), list(adata.var_names), *map(list, slots)])
        return layout, [dense(matrix).tobytes() for matrix in _matrices(adata).values()]

    before = contents()
    steps = {"validate or fit": lambda: lifecycle.fit_modality(modality, adata, 0), **_methods(modality, adata)}
    for name, step in steps.items():
        step()
        _require(contents() == before, f"{name} changed its input. Work on the copy that self.matrix gives.")


@_check
def dense_equals_sparse(modality: Modality, adata: AnnData) -> None:
    expected = _outputs(_fitted(modality, adata), adata)
    for storage, convert in {"dense": dense, "CSC": sparse.csc_matrix}.items():
        other = _converted(adata, convert)
        found = _outputs(_fitted(modality, other), other)
        _require_same(found, expected, f"for {storage} input. Read values through self.matrix")


@_check
def rows_are_independent(modality: Modality, adata: AnnData) -> None:
    fitted = _fitted(modality, adata)
    network = _Network(fitted, adata)
    expected = _outputs(fitted, adata) | network.outputs()
    order = np.random.default_rng(0).permutation(adata.n_obs)
    for what, rows in {"in another order": order, "in a subset": order[:7], "alone": order[:1]}.items():
        part = adata[rows].copy()
        network.load(fitted, part)
        found = _outputs(fitted, part) | network.outputs()
        wanted = {name: values[rows] for name, values in expected.items()}
        _require_same(found, wanted, f"for the same cells {what}. Learn statistics in fit, and keep them in state")


@_check
def new_data_does_not_refit(modality: Modality, adata: AnnData) -> None:
    old, new = adata[::2].copy(), adata[1::2].copy()
    fitted = _fitted(modality, old)
    untouched = deepcopy(fitted)
    fitted.validate(new.copy())
    _outputs(fitted, new)
    _require(_stored(fitted) == _stored(untouched), "state changed on new data. Write to it only in fit.")
    _require_same(_outputs(fitted, old), _outputs(untouched, old), "after seeing new data. Learn only in fit")


@_check
def empty_cells_stay_finite(modality: Modality, adata: AnnData) -> None:
    filled = (np.arange(adata.n_obs) >= 3).astype(np.float32)
    emptied = _converted(adata, lambda matrix: sparse.csr_matrix(dense(matrix) * filled[:, None]))
    _require_finite(_fitted(modality, adata), emptied, "an empty cell")


@_check
def empty_features_stay_finite(modality: Modality, adata: AnnData) -> None:
    if adata.n_vars > 1:
        filled = (np.arange(adata.n_vars) > 0).astype(np.float32)
        emptied = _converted(adata, lambda matrix: sparse.csr_matrix(dense(matrix) * filled))
        _require_finite(_fitted(modality, _sample(modality, emptied)), emptied, "a feature that is always zero")


@_check
def state_survives_saving(modality: Modality, adata: AnnData) -> None:
    fitted = _fitted(modality, adata)
    with TemporaryDirectory() as folder:
        write_archive(Path(folder) / "modality", "model", lifecycle.describe(fitted))
        restored = lifecycle.restore(read_archive(Path(folder) / "modality", "model"), "modality", modality)
    advice = "after saving and loading. Keep what fit learns in state"
    _require_same(_outputs(restored, adata), _outputs(fitted, adata), advice)
    saved, loaded = _Network(fitted, adata), _Network(restored, adata, seed=1)
    loaded.load_state_dict(saved.state_dict())
    _require_same(
        loaded.outputs(), saved.outputs(), "after saving and loading. Register tensors as parameters or buffers"
    )


@_check
def seeds_reproduce(modality: Modality, adata: AnnData) -> None:
    before = _global_random_state()
    first, second = _fitted(modality, adata), _fitted(modality, adata)
    outputs = _outputs(first, adata), _outputs(second, adata)
    advice = "Draw from np.random.default_rng(seed)"
    _require(_global_random_state() == before, f"a global random state was used or reset. {advice}.")
    _require_same(*outputs, f"between fits with one seed. {advice}")
    networks = _Network(first, adata).outputs(), _Network(first, adata).outputs()
    _require_same(*networks, "between modules built with one torch seed. Initialise them with torch")


@_check
def likelihood_can_learn(modality: Modality, adata: AnnData) -> None:
    network = _Network(_fitted(modality, adata), adata)
    start = network.outputs()["log-probability"]
    optimiser = torch.optim.Adam(network.train().parameters(), 0.01)
    for _ in range(_LEARNING_STEPS):
        optimiser.zero_grad()
        log_prob = network.log_prob()
        _require(log_prob.requires_grad, "the log-probability has no gradient. Compute it with torch, without detach.")
        (-log_prob.mean()).backward()
        optimiser.step()
    end = network.outputs()["log-probability"]
    _require(end.mean() > start.mean(), f"training took the mean log-probability from {start.mean()} to {end.mean()}.")
    with torch.no_grad():
        gain = end - network.log_prob(network.hidden().roll(1, 0)).numpy()
    _require(
        gain.mean() > 3 * gain.std() / np.sqrt(len(gain)),
        "a cell is no more likely under its own hidden state than under another's. "
        "encoder_input must tell cells apart, and the decoder must use hidden.",
    )


class _Network(nn.Module):
    """A modality's encoder joined straight to its decoder, with one batch of cells."""

    def __init__(self, modality: Modality, adata: AnnData, seed: int = 0) -> None:
        super().__init__()
        self.load(modality, adata)
        torch.default_generator.manual_seed(seed)
        self.encoder = modality.encoder(self.inputs.shape[1], _N_HIDDEN)
        self.decoder = modality.decoder(_N_HIDDEN)

    def load(self, modality: Modality, adata: AnnData) -> None:
        self.inputs = as_tensor(modality.encoder_input(adata.copy()), False)
        targets = modality.target(adata.copy())
        self.target = {name: as_tensor(matrix, modality.sparse_targets) for name, matrix in targets.items()}

    def hidden(self) -> Tensor:
        return nn.functional.layer_norm(self.encoder(self.inputs), [_N_HIDDEN])

    def log_prob(self, hidden: Tensor | None = None) -> Tensor:
        return cell_log_prob(self.decoder(self.hidden() if hidden is None else hidden, self.target), self.target)

    def outputs(self) -> Outputs:
        with torch.no_grad():
            return {"log-probability": self.eval().log_prob().numpy()}


def _sample(modality: Modality, adata: AnnData) -> AnnData:
    """Give cells as the core hands them over: only the declared layers, and no obs."""
    if not isinstance(adata, AnnData) or adata.n_obs < _MIN_CELLS:
        raise InputError(f"The checks need an AnnData of one modality with at least {_MIN_CELLS} cells.")
    return Measurements("", adata, modality).sample(np.arange(adata.n_obs), 0, max_cells=_MAX_CELLS)


def _fitted(modality: Modality, adata: AnnData) -> Modality:
    fitted = deepcopy(modality)
    lifecycle.fit_modality(fitted, adata.copy(), 0)
    return fitted


def _methods(modality: Modality, adata: AnnData) -> dict[str, Callable[[], Any]]:
    return {
        "covariates": lambda: modality.covariates(adata),
        "encoder_input": lambda: modality.encoder_input(adata),
        "target": lambda: modality.target(adata),
        "outcome": lambda: modality.outcome(adata, modality.covariates(adata)),
        "representations": lambda: modality.representations(adata),
    }


def _outputs(modality: Modality, adata: AnnData) -> Outputs:
    outputs = {}
    for method, call in _methods(modality, adata.copy()).items():
        result = call()
        parts = (
            {f"{method}[{key!r}]": part for key, part in result.items()}
            if isinstance(result, dict)
            else {method: result}
        )
        outputs |= {name: dense(part) for name, part in parts.items()}
    return outputs


def _matrices(adata: AnnData) -> dict[str | None, Any]:
    return {name: matrix for name, matrix in {None: adata.X, **adata.layers}.items() if matrix is not None}


def _converted(adata: AnnData, convert: Callable[[Any], Any]) -> AnnData:
    matrices = {name: convert(matrix) for name, matrix in _matrices(adata).items()}
    return AnnData(matrices.pop(None, None), adata.obs.copy(), adata.var.copy(), layers=matrices)


def _stored(modality: Modality) -> tuple[str, list[bytes]]:
    text, arrays = pack(modality.state)
    return text, [array.tobytes() for array in arrays.values()]


def _require(condition: Any, problem: str) -> None:
    if not condition:
        raise AssertionError(problem)


def _require_same(found: Outputs, expected: Outputs, when: str) -> None:
    _require(found.keys() == expected.keys(), f"the keys of target or representations differ {when}.")
    for name, values in expected.items():
        rounding = 1e-4 * np.abs(values[np.isfinite(values)]).max(initial=0)
        same = found[name].shape == values.shape and np.allclose(found[name], values, 0, rounding, equal_nan=True)
        _require(same, f"{name} differs {when}.")


def _require_finite(modality: Modality, adata: AnnData, cause: str) -> None:
    modality.validate(adata.copy())
    for name, values in _outputs(modality, adata).items():
        bad = np.isinf(values) if name == "outcome" else ~np.isfinite(values)
        _require(not bad.any(), f"{name} is not finite with {cause}.")
    network = _Network(modality, adata)
    log_prob = network.log_prob()
    _require(log_prob.isfinite().all(), f"the log-probability is not finite with {cause}.")
    if log_prob.requires_grad:
        log_prob.sum().backward()
    for name, weights in network.named_parameters():
        _require(
            weights.grad is None or weights.grad.isfinite().all(), f"the gradient of {name} is not finite with {cause}."
        )


def _global_random_state() -> tuple[Any, ...]:
    numpy_state: Any = np.random.get_state()  # noqa: NPY002
    return numpy_state[1].tobytes(), *numpy_state[2:], torch.get_rng_state().numpy().tobytes()


@contextmanager
def _own_random_state() -> Iterator[None]:
    """Leave the caller's random state as it was, whatever the plugin does to it."""
    numpy_state = np.random.get_state()  # noqa: NPY002
    try:
        with torch.random.fork_rng(devices=[]):
            yield
    finally:
        np.random.set_state(numpy_state)  # noqa: NPY002
