"""The engine on plain arrays, against slow and independent implementations."""

from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn.linear_model import HuberRegressor, LinearRegression
from sklearn.model_selection import PredefinedSplit, cross_val_predict
from sklearn.tree import DecisionTreeRegressor

import simvi_mo as smo
from simvi_mo.effects import Archetypes, blocks, estimate
from simvi_mo.effects.calls import _huber_line
from simvi_mo.effects.positivity import Positivity

N = 1500


@pytest.fixture(scope="module")
def toy():
    """Identity drives both the surroundings and every outcome. Only the first five outcomes respond."""
    rng = np.random.default_rng(0)
    z = rng.normal(size=(N, 3))
    free = rng.normal(size=(N, 2))
    s = 0.6 * z[:, :2] + free
    effect = free @ rng.uniform(0.3, 0.6, (2, 60)) * (np.arange(60) < 5) * (1 + 0.4 * z[:, :1])
    y = z @ rng.normal(size=(3, 60)) + effect + rng.normal(size=(N, 60))
    return SimpleNamespace(z=z, s=s, y=y, effect=effect, folds=np.arange(N) % 4, groups=np.zeros(N, int))


def run(toy, values=None, **options):
    return estimate(toy.y if values is None else values, toy.z, toy.s, **{"groups": toy.groups} | options)


def test_responses_are_found_and_confounding_is_not(toy):
    effects = run(toy)
    assert list(effects.table["call"][:5]) == ["response"] * 5
    assert (effects.table["pval"][5:] < 0.05).mean() < 0.12
    assert np.square(effects.values() - toy.effect).to_numpy().sum() < 0.1 * np.square(toy.effect).sum()


@pytest.mark.parametrize("mode", ["joint", "individual"])
def test_equations_15_to_17(toy, mode):
    effects = run(toy, folds=toy.folds, mode=mode, n_archetypes=4)

    def residual(values):
        return values - cross_val_predict(LinearRegression(), toy.z, values, cv=PredefinedSplit(toy.folds))

    y, weights = residual(toy.y), residual(effects.archetype_weights.to_numpy(float))
    designs = [own[:, None] * np.column_stack([np.ones(N), toy.z]) for own in weights.T]
    fits = [x @ np.linalg.lstsq(x, y, 1e-5)[0] for x in ([np.hstack(designs)] if mode == "joint" else designs)]
    np.testing.assert_allclose(effects.values(), sum(fits), atol=2e-3)
    r2 = [1 - np.square(y - fit).sum(0) / np.square(y).sum(0) for fit in fits]
    np.testing.assert_allclose(effects.table["r2_spatial"], np.max(r2, 0), atol=1e-4)
    np.testing.assert_allclose(effects.table["r2_intrinsic"], 1 - np.square(y).mean(0) / toy.y.var(0), atol=1e-4)


@pytest.mark.parametrize("learner", [None, DecisionTreeRegressor(max_depth=4, random_state=0)])
def test_slope_and_error_match_doubleml(toy, learner):
    doubleml = pytest.importorskip("doubleml")
    y, s = toy.y[:, 0] - toy.effect[:, 0] + 0.5 * toy.s[:, 0], toy.s[:, 0]
    model = learner or LinearRegression()
    oracle = doubleml.DoubleMLPLR(
        doubleml.DoubleMLData.from_arrays(toy.z, y, s), model, model, draw_sample_splitting=False
    )
    oracle.set_sample_splitting(list(PredefinedSplit(toy.folds).split())).fit()

    effects = estimate(y, toy.z, s, groups=toy.groups, folds=toy.folds, learner=learner, n_archetypes=2)
    weights, found = effects.archetype_weights["A1"], effects.by_archetype().iloc[0]
    step = s[weights >= weights.quantile(0.95)].mean() - s.mean()
    assert found["effect"] / step == pytest.approx(oracle.coef[0], rel=2e-3)
    assert (found["upper"] - found["effect"]) / 1.96 / abs(step) == pytest.approx(oracle.se[0], rel=0.15)


@pytest.mark.filterwarnings("ignore:the matrix subclass:PendingDeprecationWarning")
def test_archetypes_explain_as_much_as_py_pcha(monkeypatch):
    pcha = pytest.importorskip("py_pcha")
    monkeypatch.setattr(np, "mat", np.asmatrix, raising=False)
    rng = np.random.default_rng(0)
    points = rng.dirichlet([0.4] * 5, 500) @ rng.normal(size=(5, 8)) + rng.normal(0, 0.2, (500, 8))
    points -= points.mean(0)
    archetypes = Archetypes.fit(points, 5)
    weights = archetypes.weights(points)
    explained = 1 - np.square(points - weights @ archetypes.points).sum() / np.square(points).sum()
    assert explained > pcha.PCHA(points.T, 5, delta=0.1)[4] - 2e-3
    assert weights.min() >= 0
    np.testing.assert_allclose(weights.sum(1), 1, atol=1e-4)
    assert list(weights.sum(0)) == sorted(weights.sum(0), reverse=True)
    np.testing.assert_allclose(Archetypes.fit(points[::-1], 5).points, archetypes.points, atol=0.02)
    np.testing.assert_allclose(archetypes.weights(archetypes.points), np.eye(5), atol=0.02)


@pytest.mark.parametrize("null_size", [1e-2, 1e-5, 1e-8])
def test_the_huber_line_solves_its_equations_however_far_the_responses_are(null_size):
    rng = np.random.default_rng(0)
    x, y = rng.beta(1, 4, 500), null_size * rng.chisquare(3, 500) + 0.5 * rng.random(500) * (np.arange(500) < 75)
    slope, intercept, scale = _huber_line(np.column_stack([x, y]))
    psi = ((y - slope * x - intercept) / scale).clip(-1.35, 1.35)
    np.testing.assert_allclose([psi.mean(), (psi * x).mean(), (psi**2).mean()], [0, 0, 1], atol=1e-3)


def test_the_huber_line_of_equal_points_is_flat():
    assert _huber_line(np.full((12, 2), 0.25)) == pytest.approx((0, 0.25, 0), abs=1e-9)


def test_the_huber_line_matches_scikit_learn(toy):
    effects = run(toy, mode="individual")
    oracle = HuberRegressor(alpha=0).fit(effects.table[["r2_intrinsic"]], 1000 * effects.table["r2_spatial"])
    np.testing.assert_allclose(
        1000 * np.array(effects.huber), [*oracle.coef_, oracle.intercept_, oracle.scale_], rtol=0.01
    )
    assert list(effects.table["label"][:5]) == ["spatial-induced"] * 5
    assert effects.table["label"][5:].eq("intrinsic-specific").equals(effects.table["r2_intrinsic"][5:] > 0.6)


def test_confinement_compares_distances_to_like_cells_with_those_to_all():
    rng, cluster = np.random.default_rng(0), np.repeat([0, 1, 2], 60)
    surroundings = rng.normal(size=(180, 3)) + 6 * (cluster == 0)[:, None] * [1, 1, 0]
    weights = np.column_stack([cluster == 0, cluster != 0]).astype(float)
    weights[-1] = np.nan
    found = Positivity.by_confinement(surroundings, weights, cluster)
    squared = np.square(surroundings[:-1, None] - surroundings[:-1]).sum(2)
    expected = 1 - np.mean(squared, 1, where=cluster[:-1, None] == cluster[:-1]) / squared.mean(1)
    np.testing.assert_allclose(found.continuous, [*expected.clip(0), np.nan], atol=1e-5)
    assert list(found.flagged) == [*(expected > 0.7), False]
    assert found.index[0] == pytest.approx((expected[:60] > 0.7).mean())


def test_the_papers_positivity_follows_its_definition():
    cluster = np.repeat([0, 1, 2], [100, 100, 3])
    archetype = np.concatenate([np.zeros(100, int), np.arange(100) % 2 + 1, [2, 2, 2]])
    positivity = Positivity.by_archetypes(0.7 * np.eye(3)[archetype] + 0.1, cluster)
    np.testing.assert_allclose(positivity.index, [1, 0.5, 0.5])
    np.testing.assert_allclose(positivity.continuous, np.where(cluster == 0, 0.8, 0.1))
    assert list(positivity.flagged) == list(cluster == 0)


def test_intervals_allow_for_noise_that_is_smooth_in_space():
    rng = np.random.default_rng(1)
    xy = rng.uniform(0, 64, (4096, 2))
    patch = (xy // 4).astype(int) @ [16, 1]
    y, s = rng.normal(size=(256, 100))[patch], rng.normal(size=(256, 2))[patch]
    clustered, plain = (
        estimate(y, rng.normal(size=(4096, 2)), s, groups=np.zeros(4096), coordinates=given).by_archetype()
        for given in (xy, None)
    )
    assert (
        (clustered["lower"] * clustered["upper"] > 0).mean() < 0.15 < 0.5 < (plain["lower"] * plain["upper"] > 0).mean()
    )


def test_a_lone_extreme_covariate_is_not_extrapolated_to(toy):
    covariate = np.random.default_rng(0).normal(0, 1e-2, N)
    covariate[0] = 1e3
    effects = run(toy, covariates=covariate)
    assert np.square(effects.values() - toy.effect).to_numpy().sum() < 0.1 * np.square(toy.effect).sum()


def test_units_offsets_storage_and_other_features_do_not_matter(toy, monkeypatch):
    y = np.maximum(toy.y, 0)
    plain = run(toy, y)
    np.testing.assert_allclose(run(toy, y * 1e-9 + 1).values() * 1e9, plain.values(), atol=1e-3)
    np.testing.assert_allclose(run(toy, y[:, 2]).values()[0], plain.values()[2], atol=1e-3)
    for name in ("_VALUES_PER_PANEL", "_VALUES_PER_BLOCK"):
        monkeypatch.setattr(blocks, name, 20 * N)
    pieces = run(toy, sparse.csc_array(np.tile(y, 3)))
    np.testing.assert_allclose(pieces.values(), np.tile(plain.values(), 3), atol=1e-3)
    np.testing.assert_allclose(
        np.log(pieces.table["pval"]), np.tile(np.log(plain.table["pval"]), 3), rtol=1e-2, atol=1e-3
    )


def test_gaps_are_left_out_and_not_taken_for_zero(toy):
    y = toy.y[:, :8] + 100
    y[toy.s[:, 0] > 0.3, 0] = y[toy.s[:, 0] > 0, 6] = y[5:, 7] = np.nan
    effects, seen = run(toy, y, folds=toy.folds, mode="joint", n_archetypes=3), ~np.isnan(y[:, 0])
    assert (effects.values()[[0, 6]].isna() == np.isnan(y[:, [0, 6]])).all(axis=None)
    assert list(effects.table["call"][[0, 6, 7]]) == ["response", "none", "untested"]
    assert effects.table["note"][7] == "measured in too few cells (5)"
    alone = estimate(y[seen, 0], toy.z[seen], toy.s[seen], folds=toy.folds[seen], groups=toy.groups[seen])
    assert effects.table["r2_intrinsic"][0] == pytest.approx(alone.table["r2_intrinsic"][0], abs=1e-4)


def test_constant_features_and_tiny_groups_give_nan_with_a_reason(toy):
    effects = run(toy, pd.DataFrame({"flat": 0.1, "zero": 0, "identity": toy.z[:, 0], "live": toy.y[:, 0]}))
    assert list(effects.table["note"]) == ["constant", "constant", "fixed by identity and covariates", ""]
    assert list(effects.values().notna().any()) == list(effects.table["qval"].notna()) == [False] * 3 + [True]
    by_group = effects.by_group(np.where(np.arange(N) < 4, "tiny", "large"), "live").set_index("group")
    assert by_group.loc["tiny", "effect"].isna().all()
    assert set(by_group.loc["tiny", "note"]) == {"fewer than 20 cells"}
    assert (by_group.loc["large", "lower"] < by_group.loc["large", "upper"]).all()


def test_opposite_responses_of_two_types_do_not_cancel(toy):
    kind = np.arange(N) % 2
    effect = (2 * kind - 1) * 0.4 * (toy.s[:, 0] - 0.6 * toy.z[:, 0])
    effects = run(toy, toy.y[:, 10] + effect, groups=kind)
    assert effects.table["pval"][0] < 1e-6
    assert np.corrcoef(effects.values()[0], effect)[0, 1] > 0.9


def test_intervals_cover_zero_where_nothing_responds(toy):
    noise = np.random.default_rng(2).standard_t(5, (N, 400)) + toy.z[:, :1]
    table = run(toy, noise, groups=np.arange(N) % 3).by_group(np.arange(N) % 3)
    assert 0.93 < ((table["lower"] < 0) & (table["upper"] > 0)).mean() < 0.98


def test_saving_keeps_everything(toy, tmp_path):
    y = pd.DataFrame(toy.y[:, :12], [f"cell{index}" for index in range(N)]).add_prefix("=")
    y.iloc[:100, 0], y.iloc[:, 1] = np.nan, 1
    effects = run(toy, y)
    effects.table = effects.table.sort_values("pval")
    effects.save(tmp_path / "effects")
    loaded = smo.load_effects(tmp_path / "effects")
    pd.testing.assert_frame_equal(loaded.table, effects.table)
    for read in (smo.Effects.values, smo.Effects.by_archetype, smo.Effects.embedding):
        pd.testing.assert_frame_equal(read(loaded), read(effects))
    assert (loaded.params, loaded.huber) == (effects.params, effects.huber)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"values": np.full(N, np.inf)}, "infinite"),
        ({"values": pd.DataFrame({"name": ["a"] * N})}, "not numeric"),
        ({"values": np.where(np.arange(N) < 5, 1.0, np.nan)}, "Only 5 cells"),
        ({"groups": [1, 2]}, "groups has shape"),
        ({"groups": np.arange(N)}, "cannot be estimated"),
        ({"mode": "jiont"}, "Did you mean 'joint'"),
        ({"n_archetypes": 1}, "Choose from 2"),
        ({"learner": LinearRegression}, "scikit-learn regressor"),
        ({"folds": np.zeros(N)}, "two folds"),
    ],
)
def test_mistakes(toy, options, message):
    with pytest.raises(smo.InputError, match=message):
        run(toy, **options)
