"""Time jaxprob beside other libraries, check that the results agree, and print the ratios."""

import argparse
import multiprocessing
import os
import sys
from collections.abc import Callable, Iterator
from importlib.metadata import version
from typing import Any

import numpy as np

from benchmarks import (
    bayesian,
    chains,
    default_fits,
    gallery,
    gating,
    groups,
    hidden,
    imputation,
    many,
    model_steps,
    optima,
    processes,
    products,
    signals,
)
from benchmarks.jobs import JOBS, SOLO_JOBS, Job, Unavailable
from benchmarks.processes import PROCESSES, run_process
from benchmarks.races import run_alone, run_race
from benchmarks.studies import STUDIES
from benchmarks.tables import print_header, print_row
from benchmarks.timing import (
    Timing,
    device_kind,
    in_new_process,
    one_step_alone,
    steps_alone,
    turn_about,
    whole_fit,
)

RACES = chains.RACES | signals.RACES | many.RACES | optima.RACES
ALL_STUDIES = STUDIES | optima.STUDIES | gating.STUDIES | model_steps.STUDIES | imputation.STUDIES
# A peer this much slower than the best in its trial run is not timed again.
_CONTENDER = 2.0


def _try_peers(job: Job, peers: list[str], limit: float) -> tuple[dict[str, Timing], list[str]]:
    """One run of each peer alone, so that one that hangs or fails costs only its own figure."""
    timings, notes = {}, []
    for peer in peers:
        try:
            timings |= in_new_process(limit, turn_about, job, [peer], 1)
        except multiprocessing.TimeoutError:
            notes.append(f"{peer} over the {limit:g} s limit")
        except Exception as error:
            notes.append(f"{peer} failed ({type(error).__name__}: {str(error)[:60]})")
    return timings, notes


def _compare(job: Job, options: argparse.Namespace) -> tuple[list[str], bool]:
    """The cells of one row, and whether every peer that finished agrees."""
    peers = [peer for peer in job.peers if options.peers is None or peer in options.peers]
    timings, notes = _try_peers(job, peers, options.limit)
    best = min((timing.step for timing in timings.values()), default=0)
    contenders = [peer for peer, timing in timings.items() if timing.step <= _CONTENDER * best]
    limit = options.limit * options.repeats * (len(contenders) + 1)
    libraries = ["jaxprob", "jaxprob in jit", *contenders]
    timings |= in_new_process(limit, turn_about, job, libraries, options.repeats)
    own, traced = timings.pop("jaxprob"), timings.pop("jaxprob in jit")
    errors = {peer: np.abs(timing.means - own.means).max() for peer, timing in timings.items()}
    steps = {peer: timing.step for peer, timing in timings.items() if errors[peer] <= job.agreement}
    notes += [f"{peer} DISAGREES by {errors[peer]:.2g}" for peer in timings if peer not in steps]
    listed = [f"{peer} {1e3 * steps[peer]:.0f}" for peer in sorted(steps, key=steps.__getitem__)]
    cells = [
        f"{1e3 * own.step:.1f}",
        f"{traced.step / own.step:.1f}x",
        ", ".join(listed + notes),
        f"{min(steps.values()) / own.step:.1f}x" if steps else "",
        f"{job.target:g}x" if job.target else "",
        f"{max(errors.values()):.0e}" if errors else "",
    ]
    return cells, len(steps) == len(timings)


def _run_jobs(names: list[str], options: argparse.Namespace) -> bool:
    all_agree = True
    print_header("Step, ms", "In jit", "Peers, ms", "Ratio", "Target", "Means differ by")
    for name in names:
        cells, agrees = _compare(JOBS[name], options)
        all_agree &= agrees
        print_row(name, *cells)
    print_header("First fit, s", "Later fit, s", "Steps", "Data, MB", "Peak memory, MB")
    for name in names:
        job = JOBS[name]
        first, later, steps, peak = in_new_process(20 * options.limit, whole_fit, job)
        sizes = (f"{size / 1e6:.0f}" for size in (4 * job.n * job.d, peak))
        print_row(name, f"{first:.1f}", f"{later:.2f}", str(steps), *sizes)
    return all_agree


def _run_solo(names: list[str], options: argparse.Namespace) -> bool:
    print_header("Compilation and two passes, s", "Peak memory, MB")
    for name in names:
        seconds, peak = in_new_process(10 * options.limit, one_step_alone, SOLO_JOBS[name])
        print_row(name, f"{seconds:.0f}", f"{peak / 1e6:.0f}")
    return True


def _rows_that_can_run(names: list[str], run: Callable[[str], Any]) -> Iterator[tuple[str, Any]]:
    for name in names:
        try:
            yield name, run(name)
        except (Unavailable, ModuleNotFoundError) as error:
            print_row(name, f"skipped: {error}")


def _run_races(names: list[str], options: argparse.Namespace) -> bool:
    def race(name: str) -> Any:
        return in_new_process(10 * options.limit, run_race, RACES[name], options.repeats)

    all_agree = True
    print_header("Call, ms", "Peer, ms", "Ratio", "Target", "First call, s", "Peak memory, MB")
    for name, (cells, agrees) in _rows_that_can_run(names, race):
        all_agree &= agrees
        print_row(name, *cells)
    return all_agree


def _run_hidden(names: list[str], options: argparse.Namespace) -> bool:
    def compare(name: str) -> Any:
        return in_new_process(
            20 * options.limit, hidden.compare, hidden.JOBS[name], options.repeats
        )

    all_agree = True
    figures = "Ratio", "Target", "Means differ by", "First call, s", "Peak memory, MB"
    print_header("Step, ms", "Peers, ms", *figures)
    for name, (cells, agrees) in _rows_that_can_run(names, compare):
        all_agree &= agrees
        print_row(name, *cells)
    return all_agree


def _run_default_fits(names: list[str], options: argparse.Namespace) -> bool:
    def compare(name: str) -> list[str]:
        return in_new_process(20 * options.limit, default_fits.compare, name, options.repeats)

    print_header(*default_fits.HEADER)
    for name, cells in _rows_that_can_run(names, compare):
        print_row(name, *cells)
    return True


def _run_bayesian(names: list[str], options: argparse.Namespace) -> bool:
    print_header(*bayesian.HEADER)
    for name in names:
        print_row(
            name, *in_new_process(20 * options.limit, bayesian.compare, name, options.repeats)
        )
    return True


def _run_products(names: list[str], options: argparse.Namespace) -> bool:
    print_header(*products.HEADER)
    for name in names:
        print_row(name, *in_new_process(5 * options.limit, products.compare, name, options.repeats))
    return True


def _run_studies(names: list[str], options: argparse.Namespace) -> bool:
    def study(name: str) -> str:
        return in_new_process(30 * options.limit, ALL_STUDIES[name])

    print_header("Result")
    for name, line in _rows_that_can_run(names, study):
        print_row(name, line)
    return True


def _run_processes(names: list[str], options: argparse.Namespace) -> bool:
    print_header(*processes.HEADER)
    for name, cells in _rows_that_can_run(names, lambda name: run_process(name, options.repeats)):
        print_row(name, *cells)
    return True


def _run_gallery(_: list[str], options: argparse.Namespace) -> bool:
    print_header(*gallery.HEADER)
    print_row("all", *in_new_process(100 * options.limit, gallery.run, options.repeats))
    return True


def _run_groups(_: list[str], options: argparse.Namespace) -> bool:
    print_header(*groups.HEADER)
    in_new_process(100 * options.limit, groups.run, options.repeats)
    return True


def _run_larger(names: list[str], options: argparse.Namespace) -> bool:
    def at_both_sizes(name: str) -> list[tuple[float, int]]:
        call = (steps_alone, JOBS[name]) if name in JOBS else (run_alone, RACES[name])
        return [in_new_process(30 * options.limit, *call, factor) for factor in (1, 10)]

    print_header("Time, s", "At ten times the rows, s", "Ratio", "Peak memory, MB")
    for name, (small, large) in _rows_that_can_run(names, at_both_sizes):
        times = f"{small[0]:.3f}", f"{large[0]:.2f}", f"{large[0] / small[0]:.1f}x"
        print_row(name, *times, f"{small[1] / 1e6:.0f}, then {large[1] / 1e6:.0f}")
    return True


_KINDS: tuple[tuple[Any, Any], ...] = (
    (JOBS, _run_jobs),
    (SOLO_JOBS, _run_solo),
    (products.JOBS, _run_products),
    (hidden.JOBS, _run_hidden),
    (RACES, _run_races),
    (default_fits.JOBS, _run_default_fits),
    (bayesian.JOBS, _run_bayesian),
    (PROCESSES, _run_processes),
    (ALL_STUDIES, _run_studies),
    ({"gallery"}, _run_gallery),
    ({"groups"}, _run_groups),
)


def main() -> int:
    known_names = [name for known, _ in _KINDS for name in known]
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("jobs", nargs="*", help=f"all by default: {', '.join(known_names)}")
    parser.add_argument("--peers", nargs="*", help="only these libraries, in the EM jobs")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--limit", type=float, default=60, help="seconds for a peer's trial run")
    parser.add_argument(
        "--larger", action="store_true", help="jaxprob alone, at ten times the rows"
    )
    options = parser.parse_args()
    if unknown := set(options.jobs) - set(known_names):
        parser.error(f"no such job: {', '.join(sorted(unknown))}")
    # Where these are set, they hold NumPy, and so the peers, below their best speed.
    for name in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):
        os.environ.pop(name, None)

    # First calls are timed with their compilation. Whole processes have folders of their own.
    os.environ["JAXPROB_CACHE"] = ""
    # Several processes may hold the accelerator at once.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

    print(f"jax {version('jax')} on {in_new_process(300, device_kind)}, {os.cpu_count()} cores")
    all_agree = True
    for known, run in [(JOBS | RACES, _run_larger)] if options.larger else _KINDS:
        if names := [name for name in options.jobs or known if name in known]:
            all_agree &= run(names, options)
    return 0 if all_agree else 1


if __name__ == "__main__":
    sys.exit(main())
