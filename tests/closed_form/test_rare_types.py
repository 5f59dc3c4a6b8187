import numpy as np

from simvi_mo.closed_form.components import ComponentScores
from simvi_mo.closed_form.identity import Identity


def test_a_type_of_one_cell_in_two_thousand_gets_a_group():
    rng = np.random.default_rng(0)
    cell_type = np.append(rng.integers(0, 6, 79_960), np.full(40, 6))
    scores = (3 * rng.normal(size=(7, 16))[cell_type] + rng.normal(size=(80_000, 16))).astype("f")
    components = ComponentScores(scores, np.zeros(16, int), scores.var(0), np.ones((80_000, 1), bool), [scores[:, :0]])
    group = Identity.fit(components, np.zeros(80_000, int), 1.5, 0).groups(components)
    np.testing.assert_array_equal(group == group[-1], cell_type == 6)
