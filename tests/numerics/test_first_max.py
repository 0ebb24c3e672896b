"""The index of a maximum, on which hard fits, k-means and decoding rest."""

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxprob.numerics.functions.logspace import first_max


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@given(st.integers(0, 2**32), st.sampled_from([1, 2, 5, 300]), st.sampled_from([1e-20, 1, 1e37]))
def test_it_is_numpys_with_ties_neighbours_and_infinities(dtype, seed, k, scale):
    rng = np.random.default_rng(seed)
    levels = (scale * rng.uniform(-30, 30, 3)).astype(dtype)
    levels = np.concatenate([levels, np.nextafter(levels, dtype(0)), dtype([-np.inf, np.inf])])
    scores = levels[rng.integers(0, 7 + seed % 2, (k, 64))]
    scores[:, 0] = -np.inf
    with jax.enable_x64(dtype is np.float64):
        index, peak = jax.jit(first_max, static_argnums=1)(scores, 0)
    np.testing.assert_array_equal(index, scores.argmax(0))
    np.testing.assert_array_equal(peak, scores.max(0))
