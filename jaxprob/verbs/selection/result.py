"""What `select` returns, and how it prints.

`verbs/selection/select.py` builds these records, and `plot/ranking.py` draws them.

A `Selection` holds the `table`, with a `Candidate` row for each family that was compared, and the
`families` and their `fits`. All three are in ranked order, with the winner first.
"""

import dataclasses
import math
from typing import Any, NamedTuple

import numpy as np

from jaxprob.protocol.family import Family
from jaxprob.protocol.results.fit import Fit, Status, name_of

# For each printed column after the scores: its title, its field of `Candidate` and its format.
_PRINTED = {
    "log-likelihood": ("log_likelihood", "{:.2f}"),
    "parameters": ("parameters", "{:g}"),
    "aic": ("aic", "{:.2f}"),
    "bic": ("bic", "{:.2f}"),
    "entropy": ("entropy", "{:.3f}"),
    "smallest class": ("smallest_class", "{:.1%}"),
    "adjusted_bic": ("adjusted_bic", "{:.2f}"),
}


class Candidate(NamedTuple):
    """One row of `Selection.table`."""

    name: str  # the user's own, or the family as one would type it
    score: float  # the value of the chosen criterion; lower is better
    log_likelihood: float  # of the fit to all the rows
    parameters: float  # how many are free
    status: Status  # that of the fit, and `SPURIOUS` if a narrow component cost it its place
    aic: float
    bic: float
    entropy: float  # relative: 1 if the class of every row is certain, and 0 if none is at all
    smallest_class: float  # its share of the total weight, among the classes that are not noise
    adjusted_bic: float = math.nan  # BIC with `(n + 2) / 24` in place of `n`


@dataclasses.dataclass(frozen=True, repr=False)
class Selection:
    """What `select` returns. Print it to read the table.

    Attributes:
        criterion: what the scores are.
        table: a named tuple for each family, best first, with its `name`, `score`,
            `log_likelihood`, `parameters`, `status`, `aic`, `bic`, `entropy` (as in `summary`),
            `smallest_class` (its share) and `adjusted_bic`. What does not apply is NaN.
        families, fits: in the order of the table.

    >>> jp.select(jax.random.key(0), {"counts": jp.poisson()}, [0, 1, 2])
    family   bic  behind  log-likelihood  parameters   aic  adjusted_bic  status
    counts  8.48    0.00           -3.69           1  9.39          5.82  ok
    """

    criterion: str
    table: tuple[Candidate, ...]
    families: tuple[Family, ...]
    fits: tuple[Fit, ...]
    _has_given_names: bool = False  # whether the names are the keys of a dict
    # Under `sort=False`, each family's place in the table and its short name, in the order given.
    _listing: tuple[tuple[int, str], ...] = ()

    @property
    def best(self) -> Fit:
        """The fit of the winning family."""
        return self.fits[0]

    @property
    def family(self) -> Family:
        """The winning family."""
        return self.families[0]

    @property
    def _listed(self) -> list[Candidate]:
        """The rows of the table in the order in which they are printed, under those names."""
        return [self.table[i]._replace(name=name) for i, name in self._listing] or list(self.table)

    def to_frame(self) -> Any:
        """Return the table as it is printed, in a pandas frame that can write LaTeX.

        >>> jp.select(jax.random.key(0), {"counts": jp.poisson()}, [0, 1, 2]).to_frame().index[0]
        'counts'
        """
        import pandas as pd

        frame = pd.DataFrame([row._replace(status=name_of(row.status)) for row in self._listed])  # type: ignore[arg-type]
        scores = frame.pop("score")
        frame[self.criterion] = scores
        return frame.set_index("name").dropna(axis=1, how="all")

    def __repr__(self) -> str:
        """Return the table as aligned text, with a line for each family.

        "behind" is a score less the winner's. A column is left out if it repeats the criterion, or
        is NaN throughout.
        """
        best, rows = self.table[0].score, self._listed
        figures = {
            self.criterion: ("{:.2f}", [row.score for row in rows]),
            "behind": ("{:.2f}", [row.score - best for row in rows]),
        }
        for title, (field, form) in _PRINTED.items():
            values = [getattr(row, field) for row in rows]
            if title not in figures and not np.isnan(values).all():
                figures[title] = form, values
        columns = [
            ["family", *(row.name for row in rows)],
            *(
                [title, *("n/a" if math.isnan(value) else form.format(value) for value in values)]
                for title, (form, values) in figures.items()
            ),
            ["status", *(name_of(row.status) for row in rows)],
        ]
        lines = list(zip(*columns, strict=True))
        widths = [max(map(len, column)) for column in columns]
        return "\n".join(
            "  ".join([name.ljust(widths[0]), *map(str.rjust, numbers, widths[1:]), status])
            for name, *numbers, status in lines
        )
