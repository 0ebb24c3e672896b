"""For a machine with a GPU or TPU: test there, then time the large jobs beside scikit-learn."""

import argparse
import faulthandler
import multiprocessing
import os
import subprocess
import sys
import tempfile
import threading
import time
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import default_fits
from benchmarks.device_jobs import JOBS
from benchmarks.tables import print_header, print_row
from benchmarks.timing import in_new_process, timed

# Of right answers on the device, and of what stays there.
_TESTS = (
    "runtime/test_device_answers",
    "runtime/test_disk_cache",
    "data/test_data_on_devices",
    "data/test_no_missing",
)
_STEPS, _PEER_STEPS, _PEER_SHARE = (4, 24), (1, 5), 1 / 16
_DEFAULT_FITS = default_fits.JOBS | default_fits.LARGE_JOBS
# scikit-learn would take minutes on these.
_FITS_WITHOUT_A_PEER = "fit-batch-10000", "fit-16"
# The profiler would take minutes on this one, so its launches are not counted.
_FITS_WITHOUT_A_PROFILE = ("fit-batch-10000",)
# The processes of a wave begin within this many seconds of each other.
_GRACE = 5.0


class Measured(NamedTuple):
    first_call: float  # seconds, with compilation
    seconds: float  # of one step, or of a whole call
    launches: int  # of kernels and copies, in that step or call
    kernels: list[tuple[str, float]]  # the costliest, with their shares of the time
    score: float = np.nan  # of a default fit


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


def _profile(run: Callable[[], Any], count: int) -> tuple[int, list[tuple[str, float]]]:
    """Return how much `run` launches on the device, and its `count` costliest kernels."""
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder):
            run()
        profile = jax.profiler.ProfileData.from_file(str(next(Path(folder).rglob("*.xplane.pb"))))
    times: Counter[str] = Counter()
    launches = 0
    for plane in (plane for plane in profile.planes if plane.name.startswith("/device:")):
        for event in (event for line in plane.lines for event in line.events):
            times[event.name] += event.duration_ns
            launches += 1
    return launches, [(name, time / times.total()) for name, time in times.most_common(count)]


@contextmanager
def _warming_up(name: str, limit: float, warm: Any) -> Iterator[None]:
    """Surround a job's first calls, and then wait at the barrier `warm` for the other jobs.

    A job that takes over `limit` seconds prints where it stood and ends its process, so that it
    neither holds up the others nor shares the device with them while they are timed.
    """
    began = time.perf_counter()
    faulthandler.dump_traceback_later(limit, exit=True)
    try:
        yield
        print(f"{name} is ready after {time.perf_counter() - began:.0f} s", file=sys.stderr)
    finally:
        faulthandler.cancel_dump_traceback_later()
        with suppress(threading.BrokenBarrierError):
            warm.wait(began + limit + _GRACE - time.perf_counter())


def _measure_step(name: str, options: argparse.Namespace, warm: Any, turn: Any) -> Measured:
    """Jobs compile side by side. They are timed when all are `warm`, each in its `turn`."""
    job = JOBS[name]

    def run(steps: int) -> None:
        jax.block_until_ready(job.run(arguments, steps))

    with _warming_up(name, options.limit, warm):
        arguments = jax.block_until_ready(job.arguments(options.scale))
        first_call, _ = (timed(run, steps)[0] for steps in _STEPS)
    with turn:
        seconds = _step(run, _STEPS, 3) if job.has_steps else _least(run, 0)
        launches, kernels = _profile(partial(run, _STEPS[1]), options.kernels)
        if job.has_steps:
            launches -= _profile(partial(run, _STEPS[0]), 0)[0]
            launches //= _STEPS[1] - _STEPS[0]
    return Measured(first_call, seconds, launches, kernels)


def _measure_fit(name: str, options: argparse.Namespace, warm: Any, turn: Any) -> Measured:
    """As `_measure_step`, for a whole fit with no options, from rows in NumPy."""
    job = _DEFAULT_FITS[name]
    with _warming_up(name, options.limit, warm):
        x, _ = job.data(), jax.devices()
        first_call, score = timed(job.fit, x)
    with turn:
        seconds = _least(job.fit, x)
        launches, kernels = 0, []
        if name not in _FITS_WITHOUT_A_PROFILE:
            launches, kernels = _profile(partial(job.fit, x), options.kernels)
    return Measured(first_call, seconds, launches, kernels, float(score))


def _measure(name: str, *shared: Any) -> Measured:
    """Measure one job, and print its figures at once, in case the whole run is cut short."""
    warnings.simplefilter("ignore")
    result = (_measure_step if name in JOBS else _measure_fit)(name, *shared)
    print(time.strftime("%X"), name, result, file=sys.stderr)
    return result


def _measured(names: list[str], options: argparse.Namespace) -> Iterator[tuple[str, Measured]]:
    """Run the jobs in waves. Each has a process of its own, so a failure costs only its figures."""
    context = multiprocessing.get_context("spawn")
    for first in range(0, len(names), options.together):
        wave = names[first : first + options.together]
        with context.Manager() as manager, ExitStack() as stack:
            shared = options, manager.Barrier(len(wave)), manager.Lock()
            pools = [stack.enter_context(ProcessPoolExecutor(1, context)) for _ in wave]
            running = [
                pool.submit(_measure, name, *shared) for name, pool in zip(wave, pools, strict=True)
            ]
            for name, future in zip(wave, running, strict=True):
                try:
                    yield name, future.result()
                except Exception as error:
                    print(f"{name} failed: {error.__cause__ or error}", flush=True)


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


def _peer_fit(name: str) -> tuple[float, float] | None:
    """Return the seconds and the score of the peer's default, if the peer is here and is timed."""
    job = _DEFAULT_FITS[name]
    if name in _FITS_WITHOUT_A_PEER or (name == "fit-hmm" and not find_spec("hmmlearn")):
        return None
    warnings.simplefilter("ignore")
    run = partial(job.peer, job.data(), 1, 1e-3)
    seconds, score = timed(run)
    return (_least(run) if seconds < 1 else seconds), float(score)


def _print_steps(results: dict[str, Measured], options: argparse.Namespace) -> None:
    kind, bandwidth, arithmetic = in_new_process(300, _limits, options.scale)
    print(f"\n{kind}: {bandwidth / 1e9:,.0f} GB/s, and {arithmetic / 1e9:,.0f} GFLOP/s in float32")
    figures = "Pass, ms", "Launches", "Floor, ms", "Over the floor", "scikit-learn, ms", "Ratio"
    print_header("Size", "First call, s", *figures)
    for name, (first_call, step, launches, *_) in results.items():
        floor = JOBS[name].floor(bandwidth, arithmetic) * options.scale
        cells = [f"{first_call:.0f}", f"{1e3 * step:.2f}", f"{launches:,}", f"{1e3 * floor:.3f}"]
        peer = _peer_step(name, options.scale) if options.peers else None
        compared = [f"{1e3 * peer:,.0f}", f"{peer / step:,.0f}x"] if peer else ["", ""]
        print_row(name, JOBS[name].size, *cells, f"{step / floor:.1f}x", *compared)


def _print_fits(results: dict[str, Measured], options: argparse.Namespace) -> None:
    figures = "Later call, ms", "Launches", "Log-likelihood of a row"
    print_header("Size", "First call, s", *figures, "Peer, ms", "Ratio", "Its log-likelihood")
    for name, (first_call, seconds, launches, _, score) in results.items():
        counted = f"{launches:,}" if launches else ""
        cells = [f"{first_call:.0f}", f"{1e3 * seconds:,.0f}", counted, f"{score:.4f}"]
        compared = ["", "", ""]
        if options.peers and (peer := _peer_fit(name)):
            compared = [f"{1e3 * peer[0]:,.0f}", f"{peer[0] / seconds:.2f}x", f"{peer[1]:.4f}"]
        print_row(name, _DEFAULT_FITS[name].size, *cells, *compared)


def _print_kernels(results: dict[str, Measured]) -> None:
    print_header("Kernel", "Share of the device's time")
    for name, result in results.items():
        for kernel, share in result.kernels:
            print_row(name, kernel[:80], f"{share:.1%}")


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.accelerator", description=__doc__)
    switch = {"action": argparse.BooleanOptionalAction, "default": True}
    known = [*JOBS, *_DEFAULT_FITS]
    parser.add_argument("jobs", nargs="*", help=f"all by default: {', '.join(known)}")
    parser.add_argument("--tests", **switch)
    parser.add_argument("--peers", **switch)
    parser.add_argument("--scale", type=float, default=1, help="a factor on the rows of a step")
    parser.add_argument("--together", type=int, default=3, help="jobs that compile at once")
    parser.add_argument("--limit", type=float, default=600, help="seconds for a job's first calls")
    parser.add_argument("--kernels", type=int, default=0, help="list each job's costliest")
    options = parser.parse_args()
    if unknown := set(options.jobs) - set(known):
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
    print(f"jax {jax.__version__}, beside {os.cpu_count()} cores")
    names = options.jobs or known
    results = dict(_measured(names, options))
    for jobs, print_table in (JOBS, _print_steps), (_DEFAULT_FITS, _print_fits):
        if own := {name: result for name, result in results.items() if name in jobs}:
            print_table(own, options)
    if options.kernels:
        _print_kernels(results)
    return 0 if len(results) == len(names) else 1


if __name__ == "__main__":
    sys.exit(main())
