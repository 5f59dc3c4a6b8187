import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import simvi_mo as smo
from simvi_mo._utils.archives import read_archive, write_archive

seeded = settings(max_examples=50, derandomize=True, database=None, deadline=None)
numeric_arrays = arrays.arrays(
    st.sampled_from(["?", "i1", "u4", "i8", "f2", "f4", "f8", ">f4"]), arrays.array_shapes(min_dims=0, min_side=0)
)
leaves = st.none() | st.booleans() | st.integers() | st.floats() | st.text() | numeric_arrays.map(np.transpose)
leaves |= st.lists(st.text(), max_size=3).map(lambda texts: np.array(texts, object))
keys = st.text().filter(lambda key: not key.startswith("__"))
trees = st.recursive(leaves, lambda tree: st.lists(tree, max_size=3) | st.dictionaries(keys, tree, max_size=3))


@seeded
@given(trees)
def test_any_state_survives_an_archive(tmp_path_factory, tree):
    path = tmp_path_factory.getbasetemp() / "archive"
    write_archive(path, "model", tree)
    np.testing.assert_equal(read_archive(path, "model"), tree)


@seeded
@given(st.floats(0, 1, exclude_max=True))
def test_an_archive_cut_anywhere_is_refused(tmp_path_factory, share):
    path = tmp_path_factory.getbasetemp() / "archive"
    write_archive(path, "model", {"weights": np.arange(50.0)})
    whole = path.read_bytes()
    path.write_bytes(whole[: int(share * len(whole))])
    with pytest.raises(smo.InputError, match="truncated"):
        read_archive(path, "model")
