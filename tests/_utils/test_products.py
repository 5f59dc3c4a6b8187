import numpy as np
import pytest
from scipy import sparse, special

from simvi_mo._utils.products import for_products, normal_tail, product, subtract_product


@pytest.mark.parametrize("width", [1, 7, 8, 19])
@pytest.mark.parametrize("density", [0.02, 0.6])
def test_products_agree_with_scipy_at_any_width_and_density(width, density):
    rng = np.random.default_rng(0)
    matrix = sparse.random(50, 40, density, "csr", np.float32, 0)
    right, values = rng.random((40, width), np.float32), rng.random((50, width), np.float32)
    left = for_products(matrix)
    assert sparse.issparse(left) == (density < 0.1)
    np.testing.assert_allclose(product(left, right), matrix @ right, atol=1e-5)
    expected = values - matrix @ right
    subtract_product(values, left, right)
    np.testing.assert_allclose(values, expected, atol=1e-5)


def test_the_normal_tail_keeps_its_precision_far_out():
    scores = np.linspace(-5, 12, 50, dtype=np.float32)
    np.testing.assert_allclose(normal_tail(scores), special.ndtr(-scores.astype(float)), rtol=1e-4)


@pytest.mark.parametrize("form", [np.asarray, np.asfortranarray, sparse.csr_matrix, sparse.csc_matrix])
@pytest.mark.parametrize("width", [0, 4])
def test_products_take_any_layout(form, width):
    rng = np.random.default_rng(0)
    left, right = rng.poisson(0.5, (6, 5)), rng.random((5, width), np.float32)[::-1]
    right.flags.writeable = False
    np.testing.assert_allclose(product(form(left), right), left @ right, rtol=1e-5)
