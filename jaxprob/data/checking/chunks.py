"""Running the checks of loading on the chunks of one pass over the data, in their order.

`load_rows` (`data/reading/loading.py`) has one chunk to check. `data/containers/stream.py` and
`fitting/solvers/online.py` have many. Each array is scanned once for its *flags*, the bits that say
what each column holds (`data/checking/scanning.py`). The errors and warnings that follow from those
are in `data/checking/validation.py`.

A chunk is `Inputs`: its `arrays` with their names and supports, the number of rows that are `used`
and not padding, and the `shards` that split them among any devices. The first of them are the
*parts*, which are all but the weights and the labels of whole rows. A `Scanned` is an array with
its flags, and a part's *layout* handles what differs between tables and sequences.

`Validation` gathers over the chunks the `count` of rows, whether any `has_missing` values to infer,
and by name the `flags` and the `tallies`. A tally is what a layout notes for a final warning, such
as which states a chain has left. `for_start` says that a family will be fitted to the data from
nothing, which must then also hold enough to estimate from.
"""

from typing import Any

import numpy as np

from jaxprob.data.checking import validation
from jaxprob.data.checking.exposure import require_exposure, require_logarithms
from jaxprob.data.checking.scanning import Scanned
from jaxprob.data.containers.rows import Rows
from jaxprob.data.layouts import layout_of
from jaxprob.data.reading.inputs import Inputs, as_rows
from jaxprob.runtime.tracing import is_traced
from jaxprob.runtime.types import Flag


class Validation:
    """What the chunks of one pass have shown so far. Call `check` on each, and then `conclude`.

    `for_start` says that a family will be fitted to the data from nothing. Such data must also hold
    enough to estimate from, which data that is only scored need not.
    """

    def __init__(self, for_start: bool) -> None:
        self.for_start = for_start
        self.count = 0  # the rows that have been checked
        self.has_missing: Flag = False  # whether any chunk lacks values that models must infer
        # By the name of each concrete array, the flags `(d,)` of all its chunks together.
        self.flags: dict[str, Any] = {}
        self.tallies: dict[str, np.ndarray | None] = {}  # by part, its `Layout.tally` so far

    def check(self, chunk: Inputs) -> Rows:
        """Check a chunk that is on the device, and return it as `Rows`.

        An invalid concrete value raises an error, which numbers its row among all the chunks.
        Traced values cannot be refused, so their verdict goes into `Rows.is_valid`.

        The layouts then say whether the parts agree, and whether models have missing values to
        infer. `require_exposure` and `require_logarithms` check any offset, a covariate that holds
        the log of an exposure.
        """
        scanned = [
            Scanned.of(name, support, array, chunk.used, chunk.shards)
            for array, support, name in chunk.each()
        ]
        is_valid = self._check_entries(scanned, chunk)
        has_missing: Flag = False
        parts = scanned[: chunk.structure.num_leaves]
        # Each kind of layout judges its own parts together.
        for kind in dict.fromkeys(type(layout_of(part.support)) for part in parts):
            alike = [part for part in parts if type(layout_of(part.support)) is kind]
            is_valid &= kind.are_consistent(parts, self.count)
            has_missing |= kind.needs_inference(alike)
        require_exposure(parts, self.count)
        require_logarithms(parts)
        if self.for_start:
            self._add_to_tallies(parts, chunk)
        self.count += chunk.used or len(chunk.arrays[0])
        # `conclude` takes the names, supports and shapes from the last chunk.
        self.last, self.titles = scanned, chunk.titles
        self.has_missing = self.has_missing | has_missing
        return as_rows(chunk, has_missing, is_valid)

    def _check_entries(self, scanned: list[Scanned], chunk: Inputs) -> Flag:
        """Raise if a concrete array has an invalid entry, and return whether traced ones are valid.

        `scanned` has all the arrays of `chunk`, whose `titles` name the columns in an error. The
        flags of the concrete arrays are added to `flags`.
        """
        is_valid: Flag = True
        for array in scanned:
            if is_traced(array.flags):
                is_valid &= validation.is_usable(array.support, array.flags)
            else:
                validation.raise_on_invalid(array, self.count, chunk.titles.get(array.name, []))
                self.flags[array.name] = self.flags.get(array.name, 0) | array.flags
        return is_valid

    def _add_to_tallies(self, parts: list[Scanned], chunk: Inputs) -> None:
        """Let the layout of each part add this chunk to its `tally`, which `conclude` reports.

        The layout also gets the chunk's weights, so that rows of no weight are not noted.
        """
        weights = dict(zip(chunk.names, chunk.arrays, strict=True)).get("weights")
        for part in parts:
            so_far = self.tallies.get(part.name)
            self.tallies[part.name] = layout_of(part.support).tally(so_far, part, weights)

    def conclude(self) -> None:
        """Refuse, or warn of, what only the flags of all the chunks together show.

        Examples are weights that are all zero, and a column with nothing observed. Call it after
        the last `check`, whose scanned arrays `last` holds.
        """
        # A traced array has no entry in `flags`, and may hold the observations that others lack.
        if self.for_start and len(self.flags) >= len(self.last):
            validation.require_observations(self.last, self.flags)
        for part in self.last:
            if part.name in self.flags:
                whole = part._replace(flags=self.flags[part.name])
                validation.report(whole, self.for_start, self.titles.get(part.name, []))
            if (tally := self.tallies.get(part.name)) is not None:
                layout_of(part.support).warn_of(tally, part)
