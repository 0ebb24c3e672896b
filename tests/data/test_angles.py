"""Angles must be radians, and may be of any turn."""

import numpy as np
import pytest
from scipy import stats

import jaxprob as jp
from tests.support import KEY, assert_close

ANGLES = np.random.default_rng(0).vonmises(2, 5, 500)


@pytest.mark.parametrize(
    "x", [np.rad2deg(ANGLES) % 360, ANGLES * 12 / np.pi % 24, np.round(ANGLES * 4 / np.pi) * 45]
)
def test_degrees_and_hours_are_refused(x):
    start = jp.Univariate({"location": [0.0], "concentration": [1.0]}, jp.von_mises())
    with pytest.raises(ValueError, match=r"radians.*np.deg2rad"):
        jp.fit(KEY, jp.von_mises(), x)
    with pytest.raises(ValueError, match="radians"):
        jp.fit_stream(KEY, start, [x])


def test_radians_of_any_turn_are_taken():
    turns = np.random.default_rng(0).integers(-3, 4, 500)
    model = jp.fit(KEY, jp.von_mises(), ANGLES + 2 * np.pi * turns).model
    assert_close(model.parameters["concentration"], [stats.vonmises.fit(ANGLES, fscale=1)[0]], 1e-3)
