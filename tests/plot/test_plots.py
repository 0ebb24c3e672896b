"""What the pictures hold, against formulas."""

import itertools

import jax
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from scipy import special, stats

import jaxprob as jp
from tests.support import KEY, assert_close, normal

pytestmark = pytest.mark.xdist_group("plots")

SHAPE = np.array([[4.0, 0.0, 1.5], [0.0, 1.0, 0.0], [1.5, 0.0, 1.0]])
PAIR = jp.Mixture([0.25, 0.75], jp.Gaussian([[0.0, 0, 0], [20, 1, 5]], [SHAPE, np.eye(3)]))
TABLE = jp.Mixture(
    PAIR.weights, jp.Product({"size": PAIR.components, "count": jp.Poisson([[1.0], [2.0]])})
)
RAIN = jp.MarkovChain([1.0, 0.0], [[0.75, 0.25], [0.5, 0.5]])


@pytest.fixture
def ax():
    figure, axes = plt.subplots(1, 2)
    yield axes[0]
    assert not axes[1].has_data()
    figure.canvas.draw()


@pytest.mark.parametrize(
    ("model", "columns"),
    [(PAIR, [2, 0]), (PAIR, ["c", "a"]), (TABLE, ["c", "a"]), (TABLE, {"size": [2, 0]})],
)
def test_ellipses_lie_at_two_standard_deviations(model, columns, ax):
    frame = pd.DataFrame(normal(20, 3), columns=["a", "b", "c"]).mask(np.eye(20, 3, dtype=bool))
    assert jp.plot.density(model, frame, columns=columns, ax=ax) is ax
    edge = ax.patches[0].get_patch_transform().transform([[1, 0], [0, 1], [0.6, 0.8]])
    precision = np.linalg.inv(SHAPE[np.ix_([2, 0], [2, 0])])
    assert_close(np.einsum("ri,ij,rj->r", edge, precision, edge), [4, 4, 4])
    assert (ax.get_xlabel(), ax.get_ylabel()) == ("c", "a")
    assert len(ax.collections[0].get_offsets()) == 18


def test_contours_hold_their_share_of_the_mass(ax):
    jp.plot.density(jp.Gaussian([0.0, 0.0], 1.0), ax=ax)
    radii = [np.linalg.norm(path.vertices, axis=1).mean() for path in ax.collections[1].get_paths()]
    assert_close(stats.chi2(2).cdf(np.square(radii)), [0.99, 0.9, 0.7, 0.5, 0.3, 0.1], 0.02)


def test_one_column_is_a_curve(ax):
    whole, first, _ = jp.plot.density(PAIR, normal(50, 3), columns=0, ax=ax).lines
    grid = whole.get_xdata()
    assert_close(first.get_ydata(), 0.25 * stats.norm(0, 2).pdf(grid))
    assert_close(whole.get_ydata() - first.get_ydata(), 0.75 * stats.norm(20).pdf(grid))


def test_tails_without_moments_and_bounded_kernels_are_drawn(ax):
    cauchy = jp.Mixture([1.0], jp.StudentT([[0.0, 0.0]], [[1.0, 4.0]], [1.0]))
    assert_close(jp.plot.density(cauchy, ax=ax).patches[0].height, 8)
    jp.plot.density(jp.KDE(normal(5, 2), np.eye(2), kernel="epanechnikov"), ax=ax)


def test_histories_end_at_their_last_step(ax):
    start = jp.Mixture([0.5, 0.5], jp.Poisson([[1.0], [5.0]]))
    fits = jax.vmap(lambda x: jp.em(start, x))(np.array([[0, 1, 9, 11], [1, 2, 3, 9]]))
    lines = jp.plot.history(fits, ax=ax).lines
    assert [len(line.get_xdata()) for line in lines] == fits.steps.tolist()
    assert_close([line.get_ydata()[-1] for line in lines], list(fits.log_likelihood))


def test_the_selection_draws_the_criterion_against_k(ax):
    families = [jp.mixture(own, k) for own in (jp.poisson(), jp.gaussian("diag")) for k in (2, 1)]
    found = jp.select(KEY, families, [0, 1, 2, 30, 31, 32])
    scores = {own: row.score for own, row in zip(found.families, found.table, strict=True)}
    lines = {own.get_label(): own.get_ydata() for own in jp.plot.selection(found, ax=ax).lines}
    assert_close(lines["poisson()"], [scores[own] for own in families[1::-1]])
    assert_close(lines["diag"], [scores[own] for own in families[:1:-1]])


def test_families_of_one_size_get_bars_under_the_names_that_were_typed(ax):
    found = jp.select(KEY, [jp.mixture(jp.gaussian("diag"), 1)], normal(20, 2))
    (label,) = jp.plot.selection(found, ax=ax).get_yticklabels()
    assert label.get_text() == "mixture(gaussian(covariance='diag'), 1)"


def test_profiles_show_probabilities_and_standardised_means(ax):
    parts = {
        "a": jp.Categorical([[[0.25, 0.75]], [[1, 0]]]),
        "b": jp.Gaussian([[0], [6]], [16, 16]),
    }
    jp.plot.profiles(jp.Mixture([0.5, 0.5], jp.Product(parts)), ["sex", "size"], ax=ax)
    assert_close(np.array([line.get_xdata() for line in ax.lines]), [[0.75, -0.6], [0, 0.6]])
    assert [own.get_text() for own in ax.get_yticklabels()] == ["sex: 1", "size"]


def test_any_names_are_drawn_as_text_and_apart():
    names = [f"from $\\x{{ to ${index}, a name that goes on and on" for index in range(6)]
    chain = jp.MarkovChain(np.full(6, 1 / 6), np.full((6, 6), 1 / 6))
    model, frame = jp.Mixture(chain.initial, jp.Gaussian(np.eye(6), np.ones(6))), normal(9, 6)
    frame = pd.DataFrame(frame, columns=names)
    for draw in [
        lambda: jp.plot.marginals(chain.transition, names),
        lambda: jp.plot.sources(frame),
        lambda: jp.plot.states(frame[names[0]], np.arange(9) % 6, names=names),
        lambda: jp.plot.profiles(model, names, names),
        lambda: jp.plot.classes(model, frame, names[1:3], names),
        lambda: jp.plot.transition(chain, names),
    ]:
        plt.close("all")
        (ax := draw()).figure.canvas.draw()
    for label in ax.get_xticklabels():
        assert label.get_rotation() == 45
        assert min(label.get_window_extent().min) >= 0


def test_a_history_goes_on_symlog_axes(ax):
    ax.set_yscale("symlog")
    fit = jp.em(jp.Poisson([1.0]), [2, 6], max_steps=3, tol=0)
    assert_close(jp.plot.history(fit, ax=ax).lines[0].get_ydata(), fit.history)


def test_images_are_laid_out_by_rows(ax):
    model = jp.Mixture(np.ones(3) / 3, jp.Poisson(np.arange(18.0).reshape(3, 6)))
    grid = jp.plot.images(model, (2, 3), across=2, ax=ax).images[0].get_array()
    assert grid[:2, 4:].tolist() == [[6, 7, 8], [9, 10, 11]]
    assert grid[3:, :3].tolist() == [[12, 13, 14], [15, 16, 17]]
    assert grid.mask[3:, 3:].all()


def test_sources_do_not_overlap(ax):
    signals = np.column_stack([1e6 + normal(50), np.zeros(50), 1e-6 * normal(50)])
    for index, line in enumerate(jp.plot.sources(signals, rate=10, ax=ax).lines):
        assert abs(line.get_ydata() + index).max() < 0.5
        assert line.get_xdata()[-1] == 4.9


def test_loadings_of_sources_are_correlations(ax):
    model = jp.ICA([0.0, 0.0], [[1.0, 0], [-1, 1]], [[1.0, 0], [1, 1]], [3.0, 4.0])
    assert_close(jp.plot.loadings(model, ax=ax).images[0].get_array().data, [[1, 0], [0.6, 0.8]])


def test_transitions_of_order_two_name_their_pasts(ax):
    table = np.random.default_rng(0).dirichlet([1, 1], (2, 2))
    jp.plot.transition(jp.MarkovChain(np.full((2, 2), 0.25), table, 2), names="ab", ax=ax)
    assert ax.get_yticklabels()[1].get_text() == "a, b"
    assert_close(ax.images[0].get_array().data[1], table[0, 1])


def test_marginals_and_their_bands(ax):
    walk = jp.GaussianChain([0.0], [[1.0]], [[1.0]], [0.0], [[1.0]])
    jp.plot.marginals(jp.markov.marginals(walk, 4), ax=ax)
    assert_close(ax.collections[0].get_paths()[0].vertices[:, 1].max(), 4)
    wet = jp.plot.marginals(jp.markov.marginals(RAIN, 3), ax=ax).lines[-1]
    assert_close(wet.get_ydata(), [0, 0.25, 0.3125])


def test_an_estimate_lies_in_its_band(ax):
    found = jp.montecarlo.estimate(KEY, lambda z: z > np.arange(2.0), jax.random.normal, 1000)
    jp.plot.estimate(found, [5, 6], exact=stats.norm.sf([0, 1]), ax=ax)
    heights = ax.collections[0].get_paths()[0].vertices[:, 1]
    assert_close([heights.min(), heights.max()], [found.lower[1], found.upper[0]])
    assert_close(ax.lines[0].get_ydata(), found.value)


@pytest.mark.parametrize(
    ("picture", "arguments", "message"),
    [
        ("density", (RAIN,), "model of measurements"),
        ("density", (PAIR, np.ones((4, 2))), "2 column.* has 3"),
        ("history", (PAIR,), "takes a Fit"),
        ("images", (np.ones((2, 6)),), "pass its shape"),
        ("images", (np.ones((1001, 4)),), "not 1,001"),
        ("loadings", (PAIR,), "takes a FactorAnalyzer"),
        ("transition", (jp.MarkovChain([1.0], [[[1.0]]]),), "homogeneous"),
        ("sources", (np.ones((2, 2, 2)),), "must have shape"),
        ("sources", (np.ones((8, 2500)),), "transpose"),
        ("sources", (PAIR,), "not a model"),
        ("estimate", ([],), "one estimate of a vector"),
    ],
)
def test_what_cannot_be_drawn_is_named(picture, arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        getattr(jp.plot, picture)(*arguments)


def test_a_questionnaire_has_one_row_for_each_item():
    probs = np.random.default_rng(0).dirichlet(np.ones(6), (2, 25))
    table = jp.schema(pd.DataFrame(np.tile(np.arange(1, 7), (25, 9)).T), kinds="category")
    model = jp.Mixture([0.5, 0.5], jp.Product({"category": jp.Categorical(probs, (6,) * 25)}))
    lines = jp.plot.profiles(model, table).lines
    assert_close([line.get_xdata() for line in lines], list(probs @ np.arange(1, 7)))


def test_regressions_are_drawn_as_lines_and_at_covariates():
    lines = jp.Regression([[1.0], [0.0]], [[[0.0]], [[2.0]]], [[0.1], [0.1]])
    model, z, y = jp.GatedMixture([0.0, 0.0], [[0.0, 1.0]], lines), [0.0, 1, 3], [1.0, 2, 6]
    for draw in jp.plot.classes, jp.plot.density:
        ax = draw(model, y, covariates=z, ax=plt.subplots()[1])
        assert_close(
            [line.get_ydata()[[0, -1]] for line in ax.lines], [np.ones(2), np.array([0, 6])]
        )
    curve = jp.plot.density(model, covariates=[3.0], ax=plt.subplots()[1]).lines[0]
    assert abs(curve.get_xdata()[curve.get_ydata().argmax()] - 6) < 0.05
    assert len(jp.plot.profiles(model, covariates=z, ax=plt.subplots()[1]).lines) == 2


def test_the_states_of_a_schemas_data_are_drawn_in_order_of_time():
    frame = pd.DataFrame({"year": [2003, 2002, 2001], "count": [30, 1, 2]})
    x = jp.schema(frame, time="year", kinds="count").encode(frame)
    emissions = jp.Product({"count": jp.Poisson([[1.0], [30.0]])})
    model = jp.HMM([0.5, 0.5], np.full((2, 2), 0.5), emissions)
    for path in model, jp.predict(model, x):
        ax = jp.plot.states(x, path, time=frame.year, ax=plt.subplots()[1])
        assert ax.lines[0].get_xydata().tolist() == [[2001, 2], [2002, 1], [2003, 30]]
        assert ax.collections[1].get_paths()[0].get_extents().x0 == 2002.5


def test_the_residuals_of_a_true_model_of_flags_lie_on_the_line():
    flags = np.random.default_rng(0).random((1, 2000, 1)) < 0.3
    model = jp.HMM([1.0], [[1.0]], jp.Bernoulli([[0.3]]))
    points = jp.plot.residuals(model, flags)[0].lines[0].get_xydata()
    assert abs(points[:, 1] - points[:, 0])[abs(points[:, 0]) < 2].max() < 0.15


def count_models():
    poisson, spread = jp.regression("poisson"), jp.regression("negative_binomial")
    return {
        "Poisson": poisson,
        "NB": spread,
        "ZIP": jp.zero_inflated(poisson),
        "ZINB": jp.zero_inflated(spread),
        "two Poissons": jp.mixture(poisson, 2),
        "three Poissons": jp.mixture(poisson, 3),
    }


@pytest.mark.exhaustive
def test_six_count_models_are_told_apart_in_a_dict_and_in_a_list():
    rng, named = np.random.default_rng(0), count_models()
    y, z = rng.poisson(3, 200) * (rng.random(200) < 0.7), rng.normal(size=200)
    found = jp.select(KEY, named, y, covariates=z)
    ax = jp.plot.selection(found, ax=plt.subplots()[1])
    assert [label.get_text() for label in ax.get_yticklabels()] == [row.name for row in found.table]
    assert {line.split("  ")[0] for line in str(found).splitlines()[1:]} == set(named)
    ax = jp.plot.selection(jp.select(KEY, named.values(), y, covariates=z), ax=plt.subplots()[1])
    labels = {text.get_text() for text in ax.get_legend().texts}
    assert len(labels) == 5 and "mixture(regression(response='poisson'), k)" in labels


def test_the_names_of_a_dict_label_its_line_or_its_bars():
    named, x = {"one": jp.mixture(jp.poisson(), 1), "two": jp.mixture(jp.poisson(), 2)}, [0, 1, 30]
    ax = jp.plot.selection(jp.select(KEY, named, x), ax=plt.subplots()[1])
    assert [label.get_text() for label in ax.get_xticklabels()] == ["one", "two"]
    ax = jp.plot.selection(jp.select(KEY, named | {"again": named["one"]}, x), ax=plt.subplots()[1])
    assert [label.get_text() for label in ax.get_yticklabels()] == ["two", "one", "again"]


@pytest.fixture
def tracks():
    """A long frame out of order, of two uneven sequences with a missing time, and its schema."""
    columns = {"id": list("baaab"), "t": [1, 3, 0, 1, 0], "z": [2.0, -1, 0, 1, 0.5]}
    frame = pd.DataFrame(columns | {"y": [9.5, 0.5, -0.25, 10.25, 1.5]})
    return frame, jp.schema(frame, sequence="id", time="t", step=1, covariates="z")


def gated(emissions):
    parts = jp.Product({"measurement": emissions})
    return jp.GatedHMM([1.0, 0.0], np.zeros((2, 2)), [[[0.0, 1.0], [-1.0, 0.0]]], parts)


def test_a_gated_hmm_is_drawn_with_its_schemas_covariates(tracks):
    (frame, table), model = tracks, gated(jp.Gaussian([[0.0], [10.0]], [1.0, 1.0]))
    x, known = table.encode(frame), table.covariates(frame)
    second = jp.plot.density(model, x, covariates=known, ax=plt.subplots()[1]).lines[2]
    # From either state, the next is the second with the probability `expit(z)`.
    share = special.expit([1.0, -1.0, 2.0]).sum() / 5
    assert_close(second.get_ydata(), share * stats.norm(10).pdf(second.get_xdata()))
    matrix = jp.plot.transition(model, covariates=known, ax=plt.subplots()[1]).images[0].get_array()
    assert_close(matrix.data[0, 1], special.expit(frame.z.mean()))


@pytest.mark.exhaustive
def test_every_picture_of_switching_regressions_takes_a_schemas_covariates(tracks):
    frame, table = tracks
    model = gated(jp.Regression([[0.0], [10.0]], [[[1.0]], [[0.0]]], [[1.0], [1.0]]))
    x, known = table.encode(frame), table.covariates(frame)
    padded = np.stack([np.pad(a, ((0, 4 - len(a)), (0, 0)), constant_values=np.nan) for a in known])

    def draw(picture, *arguments, covariates=known):
        return picture(*arguments, covariates=covariates, ax=plt.subplots()[1])

    assert_close(draw(jp.plot.density, model, x).lines[0].get_ydata()[[0, -1]], [-1, 2])
    assert len(draw(jp.plot.states, x, model).collections) == 2
    assert len(jp.plot.residuals(model, x, covariates=known)[0].lines[0].get_xdata()) == 5
    for form in known, padded, frame[["z"]], frame.z, frame.z.to_numpy():
        image = draw(jp.plot.images, model, covariates=form).images[0].get_array()
        assert image.compressed().tolist() == [0.5, 10]
        assert len(draw(jp.plot.profiles, model, covariates=form).lines) == 2
        shares = draw(jp.plot.stationary, model, covariates=form).lines[1]
        assert_close(shares.get_ydata()[[0, -1]], special.expit([-1, 2]))


@pytest.mark.exhaustive
def test_a_plain_hmm_is_drawn_with_the_shares_that_it_expects():
    model = jp.HMM(RAIN.initial, RAIN.transition, jp.Gaussian([[0.0], [10.0]], [1.0, 1.0]))
    for x, share in (None, 1 / 3), ([0.5, 9.0, 1.0], (0.25 + 0.3125) / 3):
        wet = jp.plot.density(model, x, ax=plt.subplots()[1]).lines[2]
        assert_close(wet.get_ydata(), share * stats.norm(10).pdf(wet.get_xdata()))


def spans(band, axis):
    """The least and the greatest value of a band at each of its places along `axis`."""
    points = pd.DataFrame(band.get_paths()[0].vertices)
    return points.groupby(axis)[1 - axis].agg(["min", "max"]).to_numpy()


@pytest.mark.exhaustive
def test_bands_are_the_intervals_of_statsmodels_under_the_names_of_a_schema():
    import statsmodels.api as sm

    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"age": rng.normal(40, 10, 300), "noise": rng.normal(size=300)})
    frame["group"] = np.where(rng.logistic(size=300) < (frame.age - 40) / 8, "old", "young")
    frame["wet"], frame["size"] = rng.random(300) < 0.3, frame.age / 10 + rng.normal(size=300)
    table = jp.schema(
        frame,
        label="group",
        covariates=["noise", "age"],
        measurements=jp.regression(covariates=["age"]),
    )
    x, z = table.encode(frame), table.covariates(frame)
    given = {"labels": table.labels(frame)}
    fit = jp.fit(
        jax.random.key(0), jp.mixture(table.family, 2, gating=["age"]), x, covariates=z, **given
    )
    shares, lines, profile = plt.subplots(1, 3)[1]
    jp.plot.class_probabilities(fit, z, "age", table, x=x, ax=shares, **given)
    grid, is_old = sm.add_constant(shares.lines[0].get_xdata().astype(float)), frame.group == "old"
    gate = sm.GLM(is_old, sm.add_constant(frame.age), sm.families.Binomial()).fit()
    assert_close(spans(shares.collections[0], 0), gate.get_prediction(grid).conf_int(), 1e-3)
    assert (shares.get_xlabel(), shares.lines[0].get_label()) == ("age", "old")

    jp.plot.classes(fit, x, covariates=z, against="age", ax=lines, **given)
    line = sm.OLS(frame["size"][is_old], sm.add_constant(frame.age[is_old])).fit()
    expected = line.get_prediction(sm.add_constant(lines.lines[0].get_xdata().astype(float)))
    # statsmodels gives the variance its degrees of freedom, and takes Student's t.
    reach = np.outer(expected.se_mean * (line.df_resid / line.nobs) ** 0.5, [-1.96, 1.96])
    assert_close(spans(lines.collections[0], 0), expected.predicted_mean[:, None] + reach, 1e-3)
    assert (lines.get_xlabel(), lines.get_ylabel()) == ("age", "size")

    jp.plot.profiles(fit, x=x, covariates=z, ax=profile, **given)
    wet = sm.GLM(frame.wet[is_old], np.ones(is_old.sum()), sm.families.Binomial()).fit()
    assert_close(spans(profile.collections[0], 1)[0], wet.get_prediction([1.0]).conf_int()[0], 1e-3)
    assert [label.get_text() for label in profile.get_yticklabels()] == ["wet", "size"]


def test_a_rootogram_hangs_the_seen_counts_from_the_expected():
    from scipy import stats

    z, weights = np.array([0.0, 1.0, 1.0, 2.0, 0.5]), np.array([1, 2, 1, 3, 9])
    visits = pd.Series([0, 3, 1, 3, np.nan], name="visits")
    model = jp.Regression([0.0], [[0.5]], response="poisson")
    ax = jp.plot.rootogram(model, visits, weights=weights, covariates=z, ax=plt.subplots()[1])
    expected = weights[:4] @ stats.poisson.pmf(np.arange(4), np.exp(z[:4, None] / 2))
    assert_close(ax.lines[0].get_ydata() ** 2, expected)
    assert_close(np.array([bar.get_height() for bar in ax.patches]) ** 2, [1, 1, 0, 5])
    assert ax.get_xlabel() == "visits"


def test_states_part_the_units_name_the_sequences_and_keep_dates_apart():
    days = pd.date_range("2020-01-01", periods=80).astype(str)
    frame = pd.DataFrame({"who": np.repeat(["ann", "bob"], 40), "kg": np.sin(np.arange(80.0))})
    frame["mm"], frame["sky"] = 500 * frame.kg, np.resize(["sun", "rain"], 80)
    figure, ax = plt.subplots(figsize=(4, 4))
    jp.plot.states(jp.schema(frame, sequence="who").encode(frame), np.arange(80) // 30, days, ax=ax)
    figure.canvas.draw()
    assert [each.get_ylabel() for each in figure.axes] == ["kg", "mm", "sky"]
    assert [text.get_text() for text in ax.texts] == ["ann", "bob"]
    boxes = [label.get_window_extent() for label in figure.axes[-1].get_xticklabels()]
    assert len(boxes) > 2 and all(a.x1 < b.x0 for a, b in itertools.pairwise(boxes))


def test_times_that_are_digits_in_text_are_numbers():
    ax = jp.plot.states([1.0, 2.0, 9.0], [0, 0, 1], time=["8", "9", "10"])
    assert ax.lines[0].get_xdata().tolist() == [8, 9, 10]
