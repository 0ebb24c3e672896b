"""Models and results print as short summaries."""

import jax
import numpy as np
import pytest

import jaxprob as jp
from tests.kinds import kind_of, kinds
from tests.support import KEY, compilations


@kinds()
def test_a_fit_prints_in_a_few_lines_and_computes_nothing(name):
    fit = kind_of(name).fitted
    with compilations() as compiled:
        lines = repr(fit).splitlines()
    assert lines[0].startswith("Fit: ") and len(lines) < 30 and max(map(len, lines)) < 140
    assert not compiled


def test_large_arrays_show_their_shape_and_range():
    model = jp.Mixture([0.25, 0.75], jp.Bernoulli(np.linspace(0, 1, 1568).reshape(2, 784), 1.0))
    assert str(model).splitlines() == [
        "Mixture",
        "  weights: [0.25, 0.75]",
        "  components: Bernoulli",
        "    probs: shape (2, 784), from 0 to 1",
        "    pseudocount: 1.0",
    ]


def test_a_batch_counts_its_statuses():
    fits = jax.vmap(lambda x: jp.fit(KEY, jp.poisson(), x))(np.array([[1, 2], [3, 4], [0.5, 1]]))
    assert repr(fits).startswith("Fits (3,): 2 converged; 1 invalid input\n")


def test_wide_results_stay_short():
    parts = jp.Product({f"part {index}": jp.Poisson([1.0]) for index in range(100)})
    assert "100 in all" in repr(parts) and len(repr(parts).splitlines()) < 20
    assert len(repr(jp.Categorical(np.full((500, 2), 0.5), (2,) * 500))) < 200
    assert len(repr(jp.kmeans(KEY, np.arange(500.0), 2))) < 300


@pytest.mark.parametrize("transform", [jax.eval_shape, lambda f, x: jax.jit(f)(x)])
def test_fits_without_values_print(transform):
    printed = []

    def fit(x):
        printed.append(repr(found := jp.fit(KEY, jp.poisson(), x)))
        return found

    assert "rates" in repr(transform(fit, np.ones(3))) and "rates: float32[1]" in printed[0]
