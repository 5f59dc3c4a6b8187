import numpy as np
from scipy import sparse

from simvi_mo.differential.contrast import contrast


def test_contrast_matches_a_plain_regression(monkeypatch):
    monkeypatch.setattr("simvi_mo._utils.streaming._MAX_ROWS", 30)
    rng = np.random.default_rng(0)
    matrix, rows, group = rng.poisson(2, (90, 5)), rng.permutation(90)[:80], rng.random(80) < 0.4
    covariates, exposure = rng.normal(size=(80, 2)), rng.uniform(0.5, 2, 80)
    result = contrast(sparse.csr_matrix(matrix), rows, group, covariates, exposure=exposure)

    def fitted(values, design):
        root = np.sqrt(exposure)[:, None]
        return np.linalg.lstsq(design * root, values.reshape(80, -1) * root)[0]

    design, rates = np.column_stack([np.ones(80), covariates]), matrix[rows] / exposure[:, None]
    np.testing.assert_allclose(result.mean_group - result.mean_reference, fitted(rates, np.c_[design, group])[-1])
    left = group - design @ fitted(group, design)[:, 0]
    residuals = (rates - design @ fitted(rates, design)) * exposure[:, None]
    spread = (left**2 + 2 * np.maximum(design @ fitted(left**2, design)[:, 0], 0)) / 3
    np.testing.assert_allclose(result.score, left @ residuals / np.sqrt(spread @ residuals**2 * 80 / 77))
