import threading

import numpy as np
import pytest
import torch

from simvi_mo._utils.arrays import by_chunks
from simvi_mo._utils.threads import in_threads


@pytest.fixture(autouse=True)
def three_threads(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "3")


def test_results_keep_their_order_and_no_thread_starts_more():
    def work(item):
        inner = set(in_threads(lambda _: threading.get_ident(), range(4)))
        return item, inner == {threading.get_ident()} != {threading.main_thread().ident}, torch.get_num_threads()

    before = torch.get_num_threads()
    assert list(in_threads(work, range(20))) == [(item, True, 1) for item in range(20)]
    assert torch.get_num_threads() == before


def test_an_error_stops_the_items_that_are_far_ahead():
    begun = []
    with pytest.raises(ZeroDivisionError):
        list(in_threads(lambda item: begun.append(item) or 1 / item, range(100)))
    assert len(begun) <= 7


def test_chunks_are_stacked_in_any_order():
    order = np.random.default_rng(0).permutation(50)
    np.testing.assert_array_equal(by_chunks(lambda rows: order[rows], 50, 7, order), np.arange(50))
    assert by_chunks(lambda rows: np.ones((0, 3)), 0).shape == (0, 3)
