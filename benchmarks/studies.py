"""Measurements that are no race. Each runs in a new process, and gives a line of text."""

import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.jobs import real_data
from benchmarks.races import first_key
from benchmarks.timing import peak_bytes, timed


def _digit_factors() -> str:
    import jax

    import jaxprob as jp

    warnings.simplefilter("ignore")
    data, rng = real_data("mnist.npz"), np.random.default_rng(0)
    # Uniform noise below one grey level keeps the pixels that are always 0 off the floor.
    train, test = (
        (data[name] + rng.random(data[name].shape, np.float32)) / 256
        for name in ("X_train", "X_test")
    )
    start = time.perf_counter()
    fit = jp.fit(first_key(), jp.mixture(jp.factor_analyzer(10), 10), train, restarts=1, tol=1e-2)
    line = (
        f"{int(fit.steps)} steps in {time.perf_counter() - start:.0f} s ({fit.message}), "
        f"{jp.log_prob(fit.model, test).mean():.1f} nats a test digit, "
        f"peak memory {peak_bytes() / 1e6:.0f} MB"
    )

    def go_on(steps: int) -> Any:
        return jp.em(fit.model, train, max_steps=steps, tol=0).steps

    short, long = (min(timed(go_on, steps)[0] for _ in range(2)) for steps in (2, 8))
    products, x = jax.jit(lambda x, rows: (x @ rows).T @ x), jax.device_put(train)
    floor = min(timed(products, x, x[:110].T)[0] for _ in range(3))
    return f"{line}; a step {(long - short) / 6:.2f} s, two products of its size {floor:.2f} s"


def _tuebingen() -> str:
    from lingam import DirectLiNGAM, ICALiNGAM

    import jaxprob as jp

    warnings.simplefilter("ignore")
    rng, right = np.random.default_rng(0), []
    for pair in real_data("tuebingen_pairs.npz").values():
        cause = rng.integers(2)
        x = pair[:, ::-1] if cause else pair
        orders = [peer.fit(x).causal_order_ for peer in (DirectLiNGAM(), ICALiNGAM(random_state=0))]
        right.append([own[0] == cause for own in (jp.causal_order(first_key(), x).order, *orders)])
    counts = np.sum(right, axis=0)
    return "right in {} of {} pairs; DirectLiNGAM in {}, ICALiNGAM in {}".format(
        counts[0], len(right), *counts[1:]
    )


def _stream() -> str:
    import jaxprob as jp

    rng, rows, batch = np.random.default_rng(0), 10**8, 10**6
    means = np.float32([[0, 0, 0, 0], [4, 0, 0, 2], [0, 4, 2, 0]])
    with tempfile.NamedTemporaryFile() as file:
        for _ in range(rows // batch):
            x = means[rng.integers(3, size=batch)] + rng.standard_normal((batch, 4), np.float32)
            x.tofile(file)
        file.flush()

        # A new map for each batch, since pages count as memory for as long as they are mapped.
        def batches() -> Iterator[np.ndarray]:
            for first in range(0, rows, batch):
                yield np.memmap(file.name, np.float32, "r", 16 * first, (batch, 4))

        lines = []
        for verb in (jp.fit_stream, jp.fit_online):
            start = time.perf_counter()
            fit = verb(first_key(), jp.mixture(jp.gaussian(), 3), batches)
            error = abs(np.asarray(fit.model.components.mean)[:, None] - means).max(2).min(0).max()
            lines.append(
                f"{verb.__name__} {int(fit.steps):,} steps in {time.perf_counter() - start:.0f} s, "
                f"means within {error:.1g}"
            )
    return f"{'; '.join(lines)}; peak memory {peak_bytes() / 1e6:.0f} MB"


def _many_shapes() -> str:
    import jaxprob as jp

    warnings.simplefilter("ignore")
    rng, lines = np.random.default_rng(0), []
    families = jp.mixture(jp.gaussian("diag"), 2), jp.gaussian(), jp.gaussian("diag"), jp.ppca(1)
    for number in range(300):
        x = rng.standard_normal((150 + 9 * number, 2 + number // 4), np.float32)
        jp.fit(first_key(), families[number % 4], x, restarts=1, max_steps=10)
        if number % 100 == 99:
            maps = len(Path("/proc/self/maps").read_text().splitlines())
            lines.append(f"{peak_bytes() / 1e6:.0f} MB and {maps:,} maps after {number + 1}")
    return "; ".join(lines)


def _many_levels(factor: int) -> str:
    import jaxprob as jp

    rng, rows, levels = np.random.default_rng(0), 20_000 * factor, (5000, *[3] * 21)
    x = rng.integers(levels, size=(rows, len(levels)))
    model = jp.fit(first_key(), jp.mixture(jp.categorical(levels), 2), x, max_steps=1, tol=0).model
    x[:: rows // 400, 1] = -1
    return _time_and_memory(lambda: jp.impute(model, x))


def _one_long_sequence(factor: int) -> str:
    import jaxprob as jp

    rng = np.random.default_rng(0)
    x = [*rng.integers(4, size=(20_000 * factor, 10)), rng.integers(4, size=10_000 * factor)]
    family = jp.mixture(jp.markov_chain(4), 2)
    return _time_and_memory(lambda: jp.fit(first_key(), family, x, max_steps=10, tol=0).steps)


def _time_and_memory(call: Callable[[], Any]) -> str:
    return f"{timed(call)[0]:.1f} s, peak memory {peak_bytes() / 1e6:.0f} MB"


STUDIES: dict[str, Callable[[], str]] = {
    "digit-factors": _digit_factors,
    "tuebingen": _tuebingen,
    "stream": _stream,
    "many-shapes": _many_shapes,
    "many-levels": partial(_many_levels, 1),
    "many-levels-10": partial(_many_levels, 10),
    "ragged": partial(_one_long_sequence, 1),
    "ragged-10": partial(_one_long_sequence, 10),
}
