import numpy as np

from simvi_mo.closed_form.merging import groups_to_merge


def test_groups_split_by_a_response_are_merged_and_a_clone_is_not():
    rng = np.random.default_rng(0)
    cause = rng.normal(size=(3000, 1))
    clone = cause[:, 0] < -1.3
    scores = cause * [6, 0, 0] + np.outer(clone, [0, 20, 0]) + rng.normal(size=(3000, 3))
    parent = groups_to_merge(scores, cause, np.where(clone, 2, scores[:, 0] > 1), np.arange(3))
    assert parent[0] == parent[1] != parent[2]
    side = (cause[:, 0] > 0).astype(int)
    flat = np.outer(side, [2, 0, 0]) + rng.normal(size=(3000, 3))
    assert [groups_to_merge(flat, cause, side, np.array(each)).max() for each in ([0, 0], [0, 1])] == [0, 1]
