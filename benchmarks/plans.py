"""Compile each job for an H100, which needs no card, and report what one pass would launch.

This is XLA's own GPU compiler, without its autotuner. Nothing runs, so it gives no time.
"""

import math
import os
import re
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

os.environ["JAX_PLATFORMS"] = "cpu"

import jax
from jax.experimental import topologies

from benchmarks.device_jobs import DEFAULT_FITS, JOBS, Job, in_jit
from benchmarks.tables import print_header, print_row

# From the data sheet of the H100 SXM.
_MEMORY, _BANDWIDTH, _CORES, _UNITS, _GIGAHERTZ = 79 * 2**30, 3_352_320_000_000, 132, 128, 1.98
_ARITHMETIC = 2e9 * _CORES * _UNITS * _GIGAHERTZ
_TARGET = f"""
platform_name: "CUDA"
runtime_version {{ major: 12 minor: 9 }}
dnn_version_info {{ major: 9 minor: 7 }}
gpu_device_info {{
  cuda_compute_capability {{ major: 9 }}
  core_count: {_CORES} fpus_per_core: {_UNITS} clock_rate_ghz: {_GIGAHERTZ}
  device_memory_size: {_MEMORY} memory_bandwidth: {_BANDWIDTH} l2_cache_size: {50 * 2**20}
  threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
  registers_per_block_limit: 65536 registers_per_core_limit: 65536
  shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472
  block_dim_limit_x: {2**31 - 1} block_dim_limit_y: 65535 block_dim_limit_z: 65535
}}
"""
_INSTRUCTION = re.compile(r"\s*(?:ROOT )?%(\S+) = (.*?) ([a-z-]+)\((.*)")
_KERNELS = "fusion", "custom-call", "sort", "copy"


class Work(NamedTuple):
    written: float  # bytes
    kernels: int


class Instruction(NamedTuple):
    name: str
    result: str
    kind: str
    rest: str

    def calls(self, attribute: str) -> list[str]:
        found = re.findall(rf"{attribute}=(\{{.*?\}}|%[\w.-]+)", self.rest)
        return re.findall(r"%([\w.-]+)", " ".join(found))

    @property
    def turns(self) -> int | None:
        found = re.search(r'"known_trip_count":\{"n":"(\d+)"', self.rest)
        return found and int(found[1])


class Module:
    """The optimised program, as the compiler prints it."""

    def __init__(self, text: str) -> None:
        self.bodies: dict[str, list[Instruction]] = {}
        for line in text.splitlines():
            if header := re.match(r"(ENTRY )?%(\S+) \(.*\{$", line):
                body = self.bodies[header[2]] = []
                self.entry = header[2] if header[1] else ""
            elif found := _INSTRUCTION.match(line):
                body.append(Instruction(*found.groups()))

    def reached(self, name: str) -> Iterator[Instruction]:
        """Each instruction of that body, and of its loops and branches."""
        for instruction in self.bodies[name]:
            yield instruction
            for inner in instruction.calls("(?:body|_computations?)"):
                yield from self.reached(inner)

    def _written(self, kernel: Instruction) -> float:
        """An update in place writes only its slice."""
        if kernel.kind != "fusion":
            return _bytes(kernel.result)
        inner = {each.name: each for each in self.bodies[kernel.calls("calls")[0]]}
        updates = [each for each in inner.values() if each.kind == "dynamic-update-slice"]
        slices = (inner[re.findall(r"%([\w.-]+)", each.rest)[1]] for each in updates)
        return sum(_bytes(each.result) for each in slices) or _bytes(kernel.result)

    def work(self, name: str, choose: Any) -> Work:
        """Of one run, in which `choose` picks among branches. An open loop takes one turn."""
        parts = [Work(0, 0)]
        for each in self.bodies[name]:
            if each.kind in _KERNELS:
                parts.append(Work(self._written(each), 1))
            elif each.kind == "while":
                turn = self.work(each.calls("body")[0], choose)
                parts.append(Work(*(amount * (each.turns or 1) for amount in turn)))
            elif each.kind == "conditional":
                branches = each.calls("_computations?")
                parts.append(choose(self.work(branch, choose) for branch in branches))
        return Work(*map(sum, zip(*parts, strict=True)))

    def step(self) -> str:
        """Return the body that takes a step: of a search's lanes, or the loop that writes most."""
        loops = [each for each in self.reached(self.entry) if each.kind == "while"]
        loops = [each for each in loops if re.search(r'_burst\)+/while"', each.rest)] or loops
        bodies = [each.calls("body")[0] for each in loops if each.turns is None]
        return max(bodies, key=lambda body: self.work(body, max))


def _bytes(shapes: str) -> float:
    arrays = re.findall(r"\b(?:pred|[a-z]+(\d+))\[([\d,]*)\]", shapes)
    sizes = (math.prod(map(int, re.findall(r"\d+", axes))) for _, axes in arrays)
    return sum(int(bits or 8) * size for (bits, _), size in zip(arrays, sizes, strict=True)) / 8


def compiled_for_card(function: Any, arrays: list[Any]) -> Any:
    """A jitted `function`, on arrays of those shapes."""
    jax.devices()
    card = topologies.get_topology_desc("h100", "cuda", target_config=_TARGET, topology="1x1x1")
    place = jax.sharding.make_single_device_sharding(card.devices[0])
    shapes = [jax.ShapeDtypeStruct(each.shape, each.dtype, sharding=place) for each in arrays]
    with jax.default_device("gpu"):
        traced = function.trace(*shapes)
    return traced.lower().compile({"xla_gpu_autotune_level": 0})


def _compiled(job: Job) -> Any:
    sizes = []

    def arguments() -> Any:
        made = job.arguments(1)
        sizes.extend(leaf if isinstance(leaf, int) else None for leaf in jax.tree.leaves(made))
        return made

    shapes, structure = jax.tree.flatten(jax.eval_shape(arguments))
    leaves = [size or shape for size, shape in zip(sizes, shapes, strict=True)]
    return compiled_for_card(*in_jit(job, structure.unflatten(leaves), 100))


def _cells(job: Job) -> tuple[list[str], bool]:
    """One row, and whether the job fits in the card's memory."""
    program = _compiled(job)
    module, memory = Module(program.as_text()), program.memory_analysis()
    body = module.step() if job.has_steps else module.entry
    quickest, slowest = (module.work(body, choose) for choose in (min, max))
    held = memory.temp_size_in_bytes + memory.argument_size_in_bytes + memory.output_size_in_bytes

    def span(*ends: str) -> str:
        return " or ".join(dict.fromkeys(ends))

    return [
        job.size,
        f"{sum(each.kind in _KERNELS for each in module.reached(module.entry)):,}",
        span(f"{quickest.kernels:,}", f"{slowest.kernels:,}"),
        span(*(f"{work.written / job.data_bytes:.0f}x" for work in (quickest, slowest))),
        f"{memory.temp_size_in_bytes / 1e6:,.0f}",
        f"{1e3 * job.floor(_BANDWIDTH, _ARITHMETIC):.3f}",
    ], held <= _MEMORY


def main() -> int:
    print(f"jax {jax.__version__}, compiled for an H100 and not run")
    of_a_pass = "A pass launches", "And writes, over its data", "Working memory, MB", "Floor, ms"
    print_header("Size", "Kernels in the program", *of_a_pass)
    all_fit = True
    jobs = JOBS | DEFAULT_FITS
    for name in sys.argv[1:] or jobs:
        cells, fits = _cells(jobs[name])
        all_fit &= fits
        print_row(name, *cells)
    return 0 if all_fit else 1


if __name__ == "__main__":
    sys.exit(main())
