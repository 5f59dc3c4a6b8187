"""Run a modality outside a model, and compare what it gives."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import deepcopy
from typing import Any

import numpy as np
import torch
from anndata import AnnData
from torch import Tensor, nn

from simvi_mo._utils.archives import pack
from simvi_mo._utils.matrices import dense
from simvi_mo.data.measurements import Measurements
from simvi_mo.errors import InputError
from simvi_mo.plugin import lifecycle
from simvi_mo.plugin.contract import Modality
from simvi_mo.plugin.decoders import cell_log_prob
from simvi_mo.vae.batches import as_tensor

_MIN_CELLS, _MAX_CELLS, _N_HIDDEN = 20, 300, 16

Outputs = dict[str, np.ndarray]


class Probe(nn.Module):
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


def sample_of(modality: Modality, adata: AnnData) -> AnnData:
    """Give cells as the core hands them over: only the declared layers, and no obs."""
    if not isinstance(adata, AnnData) or adata.n_obs < _MIN_CELLS:
        raise InputError(f"The checks need an AnnData of one modality with at least {_MIN_CELLS} cells.")
    return Measurements("", adata, modality).sample(np.arange(adata.n_obs), 0, max_cells=_MAX_CELLS)


def fitted_copy(modality: Modality, adata: AnnData) -> Modality:
    return lifecycle.fit_modality(deepcopy(modality), adata.copy(), 0)


def methods_of(modality: Modality, adata: AnnData) -> dict[str, Callable[[], Any]]:
    return {
        "covariates": lambda: modality.covariates(adata),
        "encoder_input": lambda: modality.encoder_input(adata),
        "target": lambda: modality.target(adata),
        "outcome": lambda: modality.outcome(adata, modality.covariates(adata)),
        "representations": lambda: modality.representations(adata),
    }


def outputs_of(modality: Modality, adata: AnnData) -> Outputs:
    outputs: Outputs = {}
    for method, call in methods_of(modality, adata.copy()).items():
        result = call()
        parts = (
            {f"{method}[{key!r}]": part for key, part in result.items()}
            if isinstance(result, dict)
            else {method: result}
        )
        outputs |= {name: dense(part) for name, part in parts.items()}
    return outputs


def matrices_of(adata: AnnData) -> dict[str | None, Any]:
    return {name: matrix for name, matrix in {None: adata.X, **adata.layers}.items() if matrix is not None}


def converted(adata: AnnData, convert: Callable[[Any], Any]) -> AnnData:
    matrices = {name: convert(matrix) for name, matrix in matrices_of(adata).items()}
    return AnnData(matrices.pop(None, None), adata.obs.copy(), adata.var.copy(), layers=matrices)


def stored_state(modality: Modality) -> tuple[str, list[bytes]]:
    text, arrays = pack(modality.state)
    return text, [array.tobytes() for array in arrays.values()]


def require(condition: Any, problem: str) -> None:
    if not condition:
        raise AssertionError(problem)


def require_same(found: Outputs, expected: Outputs, when: str) -> None:
    require(found.keys() == expected.keys(), f"the keys of target or representations differ {when}.")
    for name, values in expected.items():
        rounding = 1e-4 * np.abs(values[np.isfinite(values)]).max(initial=0)
        same = found[name].shape == values.shape and np.allclose(found[name], values, 0, rounding, equal_nan=True)
        require(same, f"{name} differs {when}.")


def require_finite(modality: Modality, adata: AnnData, cause: str) -> None:
    modality.validate(adata.copy())
    for name, values in outputs_of(modality, adata).items():
        bad = np.isinf(values) if name == "outcome" else ~np.isfinite(values)
        require(not bad.any(), f"{name} is not finite with {cause}.")
    network = Probe(modality, adata)
    log_prob = network.log_prob()
    require(log_prob.isfinite().all(), f"the log-probability is not finite with {cause}.")
    if log_prob.requires_grad:
        log_prob.sum().backward()
    for name, weights in network.named_parameters():
        require(
            weights.grad is None or weights.grad.isfinite().all(), f"the gradient of {name} is not finite with {cause}."
        )


def global_random_state() -> tuple[Any, ...]:
    numpy_state: Any = np.random.get_state()  # noqa: NPY002
    return numpy_state[1].tobytes(), *numpy_state[2:], torch.get_rng_state().numpy().tobytes()


@contextmanager
def own_random_state() -> Iterator[None]:
    """Leave the caller's random state as it was, whatever the plugin does to it."""
    numpy_state = np.random.get_state()  # noqa: NPY002
    try:
        with torch.random.fork_rng(devices=[]):
            yield
    finally:
        np.random.set_state(numpy_state)  # noqa: NPY002
