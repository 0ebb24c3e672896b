"""For a machine with a GPU or TPU: test there, then time the large jobs beside scikit-learn."""

import argparse
import multiprocessing
import os
import subprocess
import sys
import tempfile
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jaxprob as jp
from benchmarks.device_jobs import JOBS, clusters
from benchmarks.tables import print_header, print_row
from benchmarks.timing import in_new_process, timed

# Of right answers on the device, and of what stays there.
_TESTS = "test_device_answers", "test_resident", "test_no_missing", "test_disk_cache"
_STEPS, _PEER_STEPS, _PEER_SHARE = (4, 24), (1, 5), 1 / 16
_DEFAULT_FITS = (200, 6, 2), (10**6, 3, 7), (10**7, 16, 16)


class Measured(NamedTuple):
    first_call: float  # seconds, with compilation
    step: float
    kernels: list[tuple[str, float]]  # the costliest, with their shares of the time


def _least(function: Callable[..., Any], *args: Any, repeats: int = 3) -> float:
    return min(timed(function, *args)[0] for _ in range(repeats))


def _step(run: Callable[[int], Any], steps: tuple[int, int], repeats: int) -> float:
    """A long run less a short one, which leaves out what both do once."""
    short, long = (_least(run, count, repeats=repeats) for count in steps)
    return (long - short) / (steps[1] - steps[0])


def _limits(scale: float) -> tuple[str, float, float]:
    """The device; its bytes a second through memory, and float32 operations a second."""
    vector, matrix, turns = jnp.ones(int(2**28 * scale)), jnp.eye(int(8192 * scale**0.5)), 16

    def repeated(step: Callable[[Any], Any], array: Any) -> float:
        loop = jax.jit(lambda a: jax.lax.fori_loop(0, turns, lambda _, a: step(a), a).sum())
        return _least(loop, array) / turns

    moving = repeated(lambda a: 0.5 * a + 1, vector)
    multiplying = repeated(lambda a: jnp.matmul(a, a, precision="highest"), matrix)
    rates = 2 * vector.nbytes / moving, 2 * len(matrix) ** 3 / multiplying
    return jax.devices()[0].device_kind, *rates


def _costliest_kernels(run: Callable[[], Any], count: int) -> list[tuple[str, float]]:
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder):
            run()
        profile = jax.profiler.ProfileData.from_file(str(next(Path(folder).rglob("*.xplane.pb"))))
    times: Counter[str] = Counter()
    for plane in (plane for plane in profile.planes if plane.name.startswith("/device:")):
        for event in (event for line in plane.lines for event in line.events):
            times[event.name] += event.duration_ns
    return [(name, time / times.total()) for name, time in times.most_common(count)]


def _measure(name: str, options: argparse.Namespace, warm: Any, turn: Any) -> Measured:
    """Jobs compile side by side. They are timed when all are `warm`, each in its `turn`."""
    warnings.simplefilter("ignore")
    job = JOBS[name]

    def run(steps: int) -> None:
        jax.block_until_ready(job.run(arguments, steps))

    try:
        arguments = jax.block_until_ready(job.arguments(options.scale))
        first_call, _ = (timed(run, steps)[0] for steps in _STEPS)
    finally:
        warm.wait()
    with turn:
        step = _step(run, _STEPS, 3) if job.has_steps else _least(run, 0)
        long_run = partial(run, _STEPS[1])
        kernels = _costliest_kernels(long_run, options.kernels) if options.kernels else []
    return Measured(first_call, step, kernels)


def _measured(options: argparse.Namespace) -> Iterator[tuple[str, Measured]]:
    context, names = multiprocessing.get_context("spawn"), options.jobs or list(JOBS)
    for first in range(0, len(names), options.together):
        wave = names[first : first + options.together]
        with context.Manager() as manager, context.Pool(len(wave)) as pool:
            shared = options, manager.Barrier(len(wave)), manager.Lock()
            results = pool.starmap(_measure, [(name, *shared) for name in wave], chunksize=1)
        yield from zip(wave, results, strict=True)


def _peer_step(name: str, scale: float) -> float | None:
    """Scaled to all the rows."""
    from benchmarks.device_peers import PEERS

    if name not in PEERS:
        return None
    warnings.simplefilter("ignore")
    with jax.default_device(jax.devices("cpu")[0]):
        arguments = JOBS[name].arguments(scale * _PEER_SHARE)
    arguments = jax.tree.map(
        lambda leaf: np.array(leaf) if leaf.dtype == np.float32 else None, arguments
    )
    PEERS[name](arguments, 1)
    return _step(partial(PEERS[name], arguments), _PEER_STEPS, 3) / _PEER_SHARE


def _default_fit(n: int, d: int, k: int) -> list[str]:
    """With no options, from rows in NumPy."""
    x, family = np.asarray(clusters(n, d, k)), jp.mixture(jp.gaussian(), k)

    def fit() -> Any:
        return jp.fit(jax.random.key(0), family, x).log_likelihood / n

    (first, _), (later, score) = timed(fit), timed(fit)
    return [f"{n:,} x {d}, k = {k}", f"{first:.1f}", f"{later:.3f}", f"{score:.4f}"]


def _print_steps(options: argparse.Namespace) -> None:
    kind, bandwidth, arithmetic = in_new_process(300, _limits, options.scale)
    print(f"jax {jax.__version__} on {kind}, beside {os.cpu_count()} cores")
    print(f"{bandwidth / 1e9:,.0f} GB/s through memory, {arithmetic / 1e9:,.0f} GFLOP/s in float32")
    figures = "Pass, ms", "Floor, ms", "Over the floor", "scikit-learn, ms", "Ratio"
    print_header("Size", "First call, s", *figures)
    results = dict(_measured(options))
    for name, (first_call, step, _) in results.items():
        floor = JOBS[name].floor(bandwidth, arithmetic) * options.scale
        cells = [f"{first_call:.0f}", f"{1e3 * step:.2f}", f"{1e3 * floor:.3f}"]
        peer = _peer_step(name, options.scale) if options.peers else None
        compared = [f"{1e3 * peer:,.0f}", f"{peer / step:,.0f}x"] if peer else ["", ""]
        print_row(name, JOBS[name].size, *cells, f"{step / floor:.1f}x", *compared)
    if options.kernels:
        print_header("Kernel", "Share of the device's time")
        for name, result in results.items():
            for kernel, share in result.kernels:
                print_row(name, kernel[:80], f"{share:.1%}")


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.accelerator", description=__doc__)
    switch = {"action": argparse.BooleanOptionalAction, "default": True}
    parser.add_argument("jobs", nargs="*", help=f"all by default: {', '.join(JOBS)}")
    parser.add_argument("--tests", **switch)
    parser.add_argument("--peers", **switch)
    parser.add_argument("--fits", **switch, help="time whole fits with no options")
    parser.add_argument("--scale", type=float, default=1, help="a factor on the rows")
    parser.add_argument("--together", type=int, default=3, help="jobs that compile at once")
    parser.add_argument("--kernels", type=int, default=0, help="list each job's costliest")
    options = parser.parse_args()
    if unknown := set(options.jobs) - set(JOBS):
        parser.error(f"no such job: {', '.join(sorted(unknown))}")
    # Several processes hold the device at once, and first calls are timed with their compilation.
    os.environ.update(XLA_PYTHON_CLIENT_PREALLOCATE="false", JAXPROB_CACHE="")
    # Where these are set, they hold NumPy, and so scikit-learn, below their best speed.
    for name in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):
        os.environ.pop(name, None)

    tests = [sys.executable, "-m", "pytest", "-q", "-m", "", f"-n{options.together}", "--dist=load"]
    tests += [f"tests/{name}.py" for name in _TESTS]
    if options.tests and subprocess.run(tests).returncode:
        return 1
    _print_steps(options)
    if options.fits:
        print_header("First call, s", "Later call, s", "Log-likelihood of a row")
        for n, d, k in _DEFAULT_FITS:
            print_row(*in_new_process(600, _default_fit, max(int(n * options.scale), 200), d, k))
    return 0


if __name__ == "__main__":
    sys.exit(main())
