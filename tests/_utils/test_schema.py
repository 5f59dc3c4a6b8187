from dataclasses import dataclass

import pytest

from simvi_mo._utils.schema import Codec, Field, Schema, list_of, optional


@dataclass
class Ring:
    size: int
    bounds: tuple = (0, 1)


RING = Schema(Ring, Field("n", attribute="size"), Field("bounds", Codec(list, tuple)))


def test_stored_keys_do_not_follow_the_names_of_fields():
    assert RING.dump(Ring(6, (0, 6))) == {"n": 6, "bounds": [0, 6]}
    assert RING.load({"n": 6, "bounds": [0, 6]}) == Ring(6, (0, 6))


@pytest.mark.parametrize(("keys", "named"), [(["size"], "bounds"), (["n", "bounds"], "'n', 'size'")])
def test_a_field_that_was_added_or_renamed_cannot_go_unnoticed(keys, named):
    with pytest.raises(TypeError, match=named):
        Schema(Ring, *keys)


@pytest.mark.parametrize(
    ("codec", "value", "stored"),
    [
        (optional(RING), None, None),
        (optional(RING, absent={}), None, {}),
        (optional(RING), Ring(1), {"n": 1, "bounds": [0, 1]}),
        (list_of(RING), [Ring(2)], [{"n": 2, "bounds": [0, 1]}]),
    ],
)
def test_nested_values(codec, value, stored):
    assert codec.dump(value) == stored
    assert codec.load(stored) == value
