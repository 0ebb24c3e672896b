"""A step of latent class regression beside StepMix's, from one start."""

import statistics
import warnings
from typing import Any

import numpy as np

from benchmarks.timing import timed

_ROWS, _ITEMS, _COVARIATES, _CLASSES = 10**5, 12, 3, 4
_STEPS = 5, 25


def latent_class_regression() -> str:
    """StepMix takes one step of Newton's method for its gate too."""
    from stepmix.stepmix import StepMix

    import jaxprob as jp

    warnings.simplefilter("ignore")
    rng = np.random.default_rng(0)
    z = rng.standard_normal((_ROWS, _COVARIATES), np.float32)
    odds = z @ rng.normal(size=(_COVARIATES, _CLASSES))
    classes, probs = (
        (odds + rng.gumbel(size=odds.shape)).argmax(1),
        rng.uniform(0.1, 0.9, (_CLASSES, _ITEMS)),
    )
    x = (rng.random((_ROWS, _ITEMS)) < probs[classes]).astype(np.float32)
    first = 0.7 * probs + 0.15
    start = jp.GatedMixture(
        np.zeros(_CLASSES), np.zeros((_COVARIATES, _CLASSES)), jp.Bernoulli(first)
    )

    class FromStart(StepMix):
        def _initialize_parameters(self, *args: Any) -> None:
            super()._initialize_parameters(*args)
            self._mm.parameters["pis"] = first.astype(np.float32)

        def _initialize_parameters_structural(self, *args: Any, **kwargs: Any) -> None:
            super()._initialize_parameters_structural(*args, **kwargs)
            self._sm.parameters["beta"] *= 0

    def own(steps: int) -> Any:
        return jp.em(start, x, covariates=z, max_steps=steps, tol=0).model.components.probs

    def peer(steps: int) -> Any:
        gate = {"method": "newton-raphson", "lr": 1.0, "max_iter": 1, "intercept": True}
        models = {"measurement": "binary", "structural": "covariate", "structural_params": gate}
        options = {"abs_tol": 0, "rel_tol": 0, "progress_bar": 0, "random_state": 0}
        return (
            FromStart(_CLASSES, max_iter=steps, **models, **options).fit(x, z)._mm.parameters["pis"]
        )

    def step(run: Any) -> tuple[float, np.ndarray]:
        (short, _), (long, found) = (timed(run, steps) for steps in _STEPS)
        return (long - short) / (_STEPS[1] - _STEPS[0]), found

    rounds = [(step(own), step(peer)) for _ in range(4)][1:]
    ours, theirs = (statistics.median(each[side][0] for each in rounds) for side in (0, 1))
    error = np.abs(rounds[0][0][1] - rounds[0][1][1]).max()
    return (
        f"{1e3 * ours:.1f} ms against StepMix's {1e3 * theirs:.0f}: {theirs / ours:.1f}x, for a "
        f"target of 10x; probabilities differ by {error:.0e}"
    )


STUDIES = {"gating": latent_class_regression}
