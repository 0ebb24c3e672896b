"""Steps and whole fits, against textbook formulas and scikit-learn."""

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import optimize, stats
from sklearn import cluster, datasets, discriminant_analysis, naive_bayes

import jaxprob as jp
from tests import oracle
from tests.support import KEY, assert_close, normal, with_missing

IRIS, SPECIES = datasets.load_iris(return_X_y=True)
IRIS, SPECIES = IRIS[20:], SPECIES[20:]


def random_mixture(rng, k, d):
    roots = np.eye(d) + rng.normal(size=(k, d, d)) / (3 * d**0.5)
    return jp.Mixture(
        rng.dirichlet([5] * k), jp.Gaussian(rng.normal(size=(k, d)) / d**0.5, roots @ roots.mT)
    )


@pytest.mark.parametrize(("d", "hard"), [(5, False), (5, True), (20, False)])
@given(seed=st.integers(0, 2**32), missing=st.floats(0.05, 0.6))
def test_a_step_with_missing_values_weights_and_labels_is_the_textbook_one(d, hard, seed, missing):
    rng = np.random.default_rng(seed)
    start, x = random_mixture(rng, 2, d), with_missing(rng.normal(size=(60, d)), missing, seed)
    weights, labels = rng.uniform(0, 2, 60), np.resize([0, 1, -1], 60)
    fit = jp.em(start, x, weights=weights, labels=labels, hard=hard, max_steps=1, tol=0)
    assert_close(fit.model, oracle.gaussian_em_step(start, x, weights, labels, hard))


def test_hard_em_reports_the_objective_that_it_maximises():
    x = with_missing(IRIS, 0.1)
    fit = jp.fit(KEY, jp.mixture(jp.gaussian(), 3), x, hard=True, restarts=1)
    model = oracle.as_float64(fit.model)

    def completed(index):
        part = oracle.component(model, index)
        rows = [oracle.gaussian_conditional(part.mean, part.covariance, row)[0] for row in x]
        return np.log(model.weights[index]) + oracle.log_prob(part, rows)

    assert_close(fit.history[-1], np.max([completed(index) for index in range(3)], 0).sum())
    assert_close(fit.log_likelihood, oracle.log_prob(model, x).sum())


def test_hard_assignments_still_integrate_the_missing_values_out():
    x = with_missing(IRIS, 0.1)
    fit = jp.fit(KEY, jp.mixture(jp.gaussian("diag"), 3), x, hard="assignments")
    classified = oracle.joint_scores(fit.model, x).max(1).sum()
    assert_close(fit.history[-1], classified)
    assert_close(jp.icl(fit.model, x), 26 * np.log(len(x)) - 2 * classified)


FLAGS, LEVELS = 1 * (IRIS.mean(0) < IRIS), IRIS.astype(int)


@pytest.mark.parametrize(
    ("family", "peer", "x"),
    [
        (jp.gaussian("diag"), naive_bayes.GaussianNB(var_smoothing=0), IRIS),
        (jp.gaussian(tied=True), discriminant_analysis.LinearDiscriminantAnalysis("lsqr"), IRIS),
        (jp.gaussian(), discriminant_analysis.QuadraticDiscriminantAnalysis(), IRIS),
        (jp.bernoulli(0.5), naive_bayes.BernoulliNB(alpha=0.5), FLAGS),
        (jp.categorical(LEVELS.max(0) + 1, 1), naive_bayes.CategoricalNB(alpha=1), LEVELS),
    ],
    ids=["naive Bayes", "LDA", "QDA", "Bernoulli", "categorical"],
)
def test_with_every_label_a_mixture_is_the_classical_classifier(family, peer, x):
    model = jp.fit(KEY, jp.mixture(family, 3), x, labels=SPECIES, restarts=1).model
    assert_close(jp.posterior(model, x), peer.fit(x, SPECIES).predict_proba(x))


def test_several_components_to_a_class_solve_exclusive_or():
    corners = np.resize([[0, 0], [0, 1], [1, 1], [1, 0]], (200, 2))
    x, classes = 8 * corners + normal(200, 2), corners.sum(1) % 2
    labels = np.where(np.arange(200) < 20, classes, -1)
    fit = jp.fit(
        KEY, jp.mixture(jp.mixture(jp.gaussian("diag"), 2), 2), x, labels=labels, restarts=5
    )
    assert (jp.predict(fit.model, x) == classes).all()


def test_a_lower_weight_for_unlabelled_rows():
    labels = np.where(np.arange(len(IRIS)) % 4, -1, SPECIES)
    family = jp.mixture(jp.gaussian("diag"), 3)
    lowered = jp.fit(KEY, family, IRIS, labels=labels, unlabelled_weight=0.1)
    assert_close(
        lowered, jp.fit(KEY, family, IRIS, labels=labels, weights=np.where(labels < 0, 0.1, 1))
    )
    ignored = jp.fit(KEY, family, IRIS, labels=labels, unlabelled_weight=0).model
    assert_close(ignored.components.mean, np.array([IRIS[labels == c].mean(0) for c in range(3)]))


def test_student_t_equals_direct_maximisation_and_resists_outliers():
    x = 5 + 2 * np.random.default_rng(0).standard_t(3, 500)
    x[:5] = 1e5
    best = optimize.minimize(
        lambda p: -stats.t.logpdf(x, *p).sum(), [3, 5, 2], method="Nelder-Mead"
    )
    fit = jp.fit(KEY, jp.student_t(), x)
    assert abs(fit.log_likelihood + best.fun) < 0.01
    assert_close(
        [fit.model.df, fit.model.mean[0], fit.model.scale[0, 0] ** 0.5], list(best.x), 0.01
    )
    assert abs(fit.model.mean[0] - 5) < 0.3


@pytest.mark.parametrize("sizes", [(2, 3, 2), (8,) * 5], ids=["listed whole", "seen rows"])
def test_a_joint_table_is_smoothed_counts(sizes):
    x = np.random.default_rng(0).binomial(np.array(sizes) - 1, 0.1, (300, len(sizes)))
    counts = np.full(sizes, 0.01)
    np.add.at(counts, tuple(x.T), 1)
    fit = jp.fit(KEY, jp.joint_table(sizes, 0.01), x)
    assert len(fit.model.rows) == min(counts.size, 300)
    assert_close(np.log(oracle.dense_table(fit.model)), np.log(counts / counts.sum()), 1e-5)


class TestKMeans:
    X = (normal(40_000, 4) + 3 * np.eye(4)[np.arange(40_000) % 4]).astype(np.float32)

    @pytest.mark.parametrize(("rows", "far"), [(300, 0), (40_000, 0), (40_000, 1e4)])
    def test_steps_equal_scikit_learn(self, rows, far):
        x = (self.X[:rows] + far * (np.arange(rows) % 4 > 1)[:, None]).astype(np.float32)
        weights = 1.0 + np.arange(rows) % 3
        found = jp.kmeans(KEY, x, 4, weights=weights, start=x[:4], max_steps=5, tol=0)
        peer = cluster.KMeans(4, init=x[:4], max_iter=5, tol=0).fit(
            x.astype(float), sample_weight=weights
        )
        assert_close(found.centers, peer.cluster_centers_, 1e-3)
        assert_close(found.inertia, peer.inertia_, 1e-5)
        assert (found.labels == peer.labels_).mean() > 0.999

    def test_it_is_hard_em_with_equal_weights_and_one_spherical_covariance(self):
        x, equal = self.X[:300], np.full(4, 0.25)
        parts = jp.Gaussian(x[:4], np.ones(4), tied=True)
        for _ in range(5):
            parts = jp.em(
                jp.Mixture(equal, parts), x, hard=True, max_steps=1, tol=0
            ).model.components
        found = jp.kmeans(KEY, x, 4, weights=np.ones(300), start=x[:4], max_steps=5, tol=0)
        assert_close(found.centers, parts.mean, 1e-5)
        assert (found.labels == jp.predict(jp.Mixture(equal, parts), x)).all()

    def test_restarts_reach_the_best_inertia(self):
        best = cluster.KMeans(5, n_init=100, random_state=0).fit(IRIS).inertia_
        assert_close(jp.kmeans(KEY, IRIS, 5, restarts=100).inertia, best)

    def test_missing_values_are_left_out_in_every_element(self):
        x = with_missing(self.X, 0.1)
        found = jax.vmap(lambda key: jp.kmeans(key, x, 4))(jax.random.split(KEY, 2))
        for centers, inertia in zip(np.asarray(found.centers), found.inertia, strict=True):
            assert_close(
                inertia, np.nansum((x[:, None] - centers) ** 2, 2, float).min(1).sum(), 1e-5
            )
            assert_close(centers[centers.argmax(1).argsort()], 3 * np.eye(4), 0.2)


class TestSelect:
    X = np.random.default_rng(0).poisson(np.resize([2, 15], 200))
    FAMILIES = tuple(jp.mixture(jp.poisson(), k) for k in (1, 2))

    @pytest.mark.parametrize("criterion", ["bic", "aic", "icl"])
    def test_the_table_holds_the_criterion_of_each_fit(self, criterion):
        found = jp.select(
            KEY, self.FAMILIES, self.X, criterion=criterion, weights=np.full(200, 2.0)
        )
        assert found.family.k == 2 and found.best is found.fits[0]
        for row, fit in zip(found.table, found.fits, strict=True):
            assert_close(row.score, getattr(jp, criterion)(fit.model, np.tile(self.X, 2)))
        assert str(found).splitlines()[1].startswith("mixture(poisson(), 2)")

    def test_leaving_one_out_has_a_closed_form(self):
        x = self.X[:12]
        found = jp.select(KEY, [jp.poisson()], x, criterion="held_out", folds=12)
        assert_close(found.table[0].score, -2 * stats.poisson.logpmf(x, (x.sum() - x) / 11).sum())

    def test_a_fit_on_the_floor_ranks_last(self):
        x = np.column_stack([self.X, 2 * self.X])
        found = jp.select(KEY, {"full": jp.gaussian(), "diag": jp.gaussian("diag")}, x)
        assert [row.name for row in found.table] == ["diag", "full"]
        assert found.table[1].score < found.table[0].score and "on floor" in str(found)
