"""Time jaxprob beside other libraries, check that the results agree, and print the ratios."""

import argparse
import multiprocessing
import os
import sys
from collections.abc import Callable
from importlib.metadata import version
from typing import Any

import numpy as np

from benchmarks import chains, signals
from benchmarks.jobs import JOBS, SOLO_JOBS, Job
from benchmarks.races import run_race
from benchmarks.studies import STUDIES
from benchmarks.timing import Timing, one_step_alone, turn_about, whole_fit

RACES = chains.RACES | signals.RACES
# A peer this much slower than the best in its trial run is not timed again.
_CONTENDER = 2.0


def _in_new_process(limit: float, function: Callable[..., Any], *args: Any) -> Any:
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply_async(function, args).get(limit)


def _try_peers(job: Job, peers: list[str], limit: float) -> tuple[dict[str, Timing], list[str]]:
    """One run of each peer alone, so that one that hangs or fails costs only its own figure."""
    timings, notes = {}, []
    for peer in peers:
        try:
            timings |= _in_new_process(limit, turn_about, job, [peer], 1)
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
    timings |= _in_new_process(limit, turn_about, job, ["jaxprob", *contenders], options.repeats)
    own = timings.pop("jaxprob")
    errors = {peer: np.abs(timing.means - own.means).max() for peer, timing in timings.items()}
    steps = {peer: timing.step for peer, timing in timings.items() if errors[peer] <= job.agreement}
    notes += [f"{peer} DISAGREES by {errors[peer]:.2g}" for peer in timings if peer not in steps]
    listed = [f"{peer} {1e3 * steps[peer]:.0f}" for peer in sorted(steps, key=steps.__getitem__)]
    cells = [
        f"{1e3 * own.step:.1f}",
        ", ".join(listed + notes),
        f"{min(steps.values()) / own.step:.1f}x" if steps else "",
        f"{job.target:g}x" if job.target else "",
        f"{max(errors.values()):.0e}" if errors else "",
    ]
    return cells, len(steps) == len(timings)


def _print_row(*cells: str) -> None:
    print("| " + " | ".join(cells) + " |", flush=True)


def _print_header(*cells: str) -> None:
    print()
    _print_row("Job", *cells)
    _print_row(*["---"] * (len(cells) + 1))


def _run_jobs(names: list[str], options: argparse.Namespace) -> bool:
    all_agree = True
    _print_header("Step, ms", "Peers, ms", "Ratio", "Target", "Means differ by")
    for name in names:
        cells, agrees = _compare(JOBS[name], options)
        all_agree &= agrees
        _print_row(name, *cells)
    _print_header("First fit, s", "Later fit, s", "Steps", "Data, MB", "Peak memory, MB")
    for name in names:
        job = JOBS[name]
        first, later, steps, peak = _in_new_process(20 * options.limit, whole_fit, job)
        sizes = (f"{size / 1e6:.0f}" for size in (4 * job.n * job.d, peak))
        _print_row(name, f"{first:.1f}", f"{later:.2f}", str(steps), *sizes)
    return all_agree


def _run_solo(names: list[str], options: argparse.Namespace) -> bool:
    _print_header("Compilation and two passes, s", "Peak memory, MB")
    for name in names:
        seconds, peak = _in_new_process(10 * options.limit, one_step_alone, SOLO_JOBS[name])
        _print_row(name, f"{seconds:.0f}", f"{peak / 1e6:.0f}")
    return True


def _run_races(names: list[str], options: argparse.Namespace) -> bool:
    all_agree = True
    _print_header("Call, ms", "Peer, ms", "Ratio", "Target", "First call, s", "Peak memory, MB")
    for name in names:
        cells, agrees = _in_new_process(10 * options.limit, run_race, RACES[name], options.repeats)
        all_agree &= agrees
        _print_row(name, *cells)
    return all_agree


def _run_studies(names: list[str], options: argparse.Namespace) -> bool:
    _print_header("Result")
    for name in names:
        _print_row(name, _in_new_process(30 * options.limit, STUDIES[name]))
    return True


_KINDS = (JOBS, _run_jobs), (SOLO_JOBS, _run_solo), (RACES, _run_races), (STUDIES, _run_studies)


def main() -> int:
    known_names = [name for known, _ in _KINDS for name in known]
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("jobs", nargs="*", help=f"all by default: {', '.join(known_names)}")
    parser.add_argument("--peers", nargs="*", help="only these libraries, in the EM jobs")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--limit", type=float, default=60, help="seconds for a peer's trial run")
    options = parser.parse_args()
    if unknown := set(options.jobs) - set(known_names):
        parser.error(f"no such job: {', '.join(sorted(unknown))}")
    # Where these are set, they hold NumPy, and so the peers, below their best speed.
    for name in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):
        os.environ.pop(name, None)

    print(f"jax {version('jax')}, {os.cpu_count()} cores")
    all_agree = True
    for known, run in _KINDS:
        if names := [name for name in options.jobs or known if name in known]:
            all_agree &= run(names, options)
    return 0 if all_agree else 1


if __name__ == "__main__":
    sys.exit(main())
