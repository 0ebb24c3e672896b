"""A race of many small fits."""

import numpy as np

from benchmarks.races import Entry, Race, first_key

_FITS = 1000


def _mixtures(factor: int) -> Race:
    """Each side makes one start, and takes plain steps to scikit-learn's default tolerance."""
    import jax
    from sklearn.mixture import GaussianMixture

    import jaxprob as jp

    rng, n = np.random.default_rng(0), 500 * factor
    means = 2 * rng.standard_normal((_FITS, 3, 4), np.float32)
    x = np.take_along_axis(means, rng.integers(3, size=(_FITS, n, 1)), axis=1)
    x += rng.standard_normal(x.shape, np.float32)
    keys, family = jax.random.split(first_key(), _FITS), jp.mixture(jp.gaussian(), 3)
    plain = {"tol": 1e-3, "max_steps": 100, "accelerate": False}
    own = jax.jit(jax.vmap(lambda key, x: jp.fit(key, family, x, restarts=1, **plain)))
    return Race(
        lambda: own(keys, x).log_likelihood / n,
        lambda: [GaussianMixture(3, random_state=0).fit(rows).lower_bound_ for rows in x],
        np.mean,
        2e-3,
    )


RACES = {"many-fits": Entry(_mixtures, "scikit-learn", 20)}
