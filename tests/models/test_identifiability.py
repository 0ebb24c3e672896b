"""A fit says so when the data cannot identify its model."""

import dataclasses
import warnings

import numpy as np
import pytest
from sklearn.datasets import load_iris

import jaxprob as jp
from tests.support import KEY

pytestmark = pytest.mark.optimized


@pytest.mark.exhaustive
def test_a_density_that_cannot_separate_the_sources_says_so():
    x = np.random.default_rng(0).uniform(size=(2000, 2)) @ [[1.0, 1.0], [0.5, 2.0]]
    family = jp.ica(method="likelihood", extended=False)
    with pytest.warns(jp.DegenerateFitWarning, match="light tails.*extended=True"):
        assert jp.fit(KEY, family, x).status == jp.Status.LIGHT_TAILS
    with warnings.catch_warnings(action="error"):
        model = jp.fit(KEY, dataclasses.replace(family, extended=True), x).model
    assert jp.amari_distance(model.unmixing, [[1.0, 0.5], [1.0, 2.0]]) < 0.05


def test_more_factors_or_classes_than_the_data_can_identify_are_named():
    with pytest.warns(jp.DegenerateFitWarning, match=r"not identified.*\(columns - rank\)"):
        assert (
            jp.fit(KEY, jp.factor_analyzer(2), load_iris().data).status
            & jp.Status.OVERPARAMETERIZED
        )
    flags = np.repeat([[0, 0], [0, 1], [1, 0], [1, 1]], [34, 16, 16, 34], 0)
    with pytest.warns(jp.DegenerateFitWarning, match="not identified.*latent classes"):
        jp.fit(KEY, jp.mixture(jp.bernoulli(), 2), flags, restarts=1)
