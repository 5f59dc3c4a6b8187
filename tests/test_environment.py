"""The caller's settings neither change our results nor are changed by us."""

import os
import subprocess
import sys
from unittest.mock import Mock

import numpy as np
import pytest
import torch

import simvi_mo as smo
from simvi_mo._utils.threads import compiled_over_rows
from simvi_mo.vae import distributed

SNAPSHOTS = """
import os, random, numpy, torch, threadpoolctl, simvi_mo as smo

def state():
    pools = {pool["num_threads"] for pool in threadpoolctl.threadpool_info()}
    draws = random.getstate(), numpy.random.get_state()[1].tobytes(), torch.get_rng_state().tolist()
    return torch.get_num_threads(), pools, draws, os.environ["OMP_NUM_THREADS"]

data = smo.datasets.simulate(200, 0, 200, n_proteins=0)
before = state()
smo.datasets.simulate_genome(data, "genome.fa")
smo.tl.motif_deviations(data, genome="genome.fa", motifs=smo.tl.load_motifs()[:3])
smo.fit(data, config={"epochs": 1})
smo.spatial_effects(data)
assert state() == before and before[0] == 1
"""
SCANPY_BEFORE_TORCH = """
import simvi_mo as smo

data = smo.datasets.simulate(200, 20, 0, n_proteins=0)
smo.tl.differential(data, groupby="cell_type", group=data.obs["cell_type"].iloc[0], method="t-test")
import torch
assert torch.get_num_threads() == 1
"""


@pytest.mark.parametrize("script", [SNAPSHOTS, SCANPY_BEFORE_TORCH], ids=["analysis", "scanpy's test"])
def test_one_thread_stays_one_thread(tmp_path, script):
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=os.environ | {"OMP_NUM_THREADS": "1"}, check=True)


def test_two_threads_repeat_themselves_and_agree_with_one(small_tissue, monkeypatch):
    def analyse(n_threads):
        monkeypatch.setenv("OMP_NUM_THREADS", str(n_threads))
        torch.set_num_threads(n_threads)
        smo.fit(mdata := small_tissue.copy(), config={"epochs": 2, "progress": False})
        return mdata.obsm["X_spatial"], smo.spatial_effects(mdata, "atac").table["pval"].to_numpy()

    before = torch.get_num_threads()
    try:
        one, two, again = map(analyse, (1, 2, 2))
    finally:
        torch.set_num_threads(before)
    np.testing.assert_equal(two, again)
    np.testing.assert_allclose(two[1], one[1], atol=0.02)


def test_loops_compile_where_nothing_can_be_cached():
    # As in a read-only installation, numba finds no place for the cache of a function without a file.
    exec("def fill(first, stop, out):\n    out[first:stop] += 1", made := {})
    compiled_over_rows(made["fill"])(50, out := np.zeros(50))
    assert (out == 1).all()


def test_a_default_device_and_autocast_change_nothing(small_tissue):
    def analyse():
        mdata = small_tissue[:150].copy()
        model = smo.fit(mdata, config={"epochs": 2, "progress": False}, device="cpu")
        effects = smo.spatial_effects(mdata, "atac:X_lsi", mode="joint")
        labels = smo.tl.niches(mdata, scale=20), smo.tl.states(mdata, effects, resolution=0.3)
        return np.column_stack([model.predict(mdata, "rna"), effects.values(), *(each.cat.codes for each in labels)])

    plain = analyse()
    torch.set_default_device("meta")
    try:
        with torch.autocast("cpu"):
            np.testing.assert_array_equal(analyse(), plain)
        assert torch.empty(1).is_meta
    finally:
        torch.set_default_device(None)


@pytest.fixture
def second_of_two(monkeypatch):
    """The second process that torchrun starts on a machine with two GPUs. Gives the stand-in for torch.distributed."""
    for name, value in {"RANK": 1, "LOCAL_RANK": 1, "WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 2}.items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "device", lambda device: torch.no_grad())
    monkeypatch.setattr(distributed, "dist", Mock())
    return distributed.dist


@pytest.mark.parametrize(
    ("asked", "device", "backend"), [("auto", "cuda:1", "nccl"), ("cuda", "cuda:1", "nccl"), ("cpu", "cpu", "gloo")]
)
def test_each_rank_gets_its_own_device_and_a_backend_for_it(second_of_two, asked, device, backend):
    with distributed.process_group(asked):
        assert distributed.pick_device(asked) == torch.device(device)
    second_of_two.init_process_group.assert_called_once_with(backend)


@pytest.mark.parametrize(
    ("asked", "n_processes", "message"),
    [("cuda:2", 2, "last GPU is cuda:1"), ("cuda:0", 2, "would share"), ("auto", 3, "--nproc-per-node 2")],
)
def test_devices_that_are_absent_or_shared_are_refused(second_of_two, monkeypatch, asked, n_processes, message):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(n_processes))
    with pytest.raises(smo.InputError, match=message), distributed.process_group(asked):
        pass
    second_of_two.init_process_group.assert_not_called()
