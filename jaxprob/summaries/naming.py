"""Finding the names of columns, levels, classes and covariates, for summaries and plots.

`summaries/summary.py`, `plot/class_profiles.py` and `plot/regressions.py` call it. A model's
*titles* are the names of the columns that it was fitted to, under a *path* such as `"x"`,
`"x['size']"` or `"covariates"` (`protocol/titles.py`).

The result is a `Names`. Its four fields are the names of the columns by part of a product (under
`None` for any other model), the levels by column, the classes, and the covariates.
"""

from typing import Any

from jaxprob.frames.schema import Schema
from jaxprob.protocol.labelling import Names
from jaxprob.protocol.named import names_in
from jaxprob.protocol.titles import Titles, column_names, frame_titles, is_dict_of_parts


def names_of(schema: Schema | None, titles: Titles, x: Any = None, covariates: Any = None) -> Names:
    """Return the names in a `schema`. Without one, take those of frames or a model's `titles`.

    A `Schema` is what `jp.schema` recorded of a frame. The names in `x` and `covariates`, where
    those are frames, come before the titles. Only a schema knows the names of levels and classes.
    """
    if schema is None:
        titles = titles | frame_titles(x, covariates)
        # A path ends in the name of its part, if it has one.
        columns = {
            (path.split("'")[-2] if "'" in path else None): list(names)
            for path, names in titles.items()
            if path != "covariates"
        }
        parts = x if is_dict_of_parts(x) else {None: x}
        columns |= {name: found for name in parts if (found := column_names(parts[name]))}
        return Names(columns, {}, (), names_in(covariates) or list(titles.get("covariates", ())))
    if not isinstance(schema, Schema):
        raise TypeError(f"schema must come from jp.schema, and not be a {type(schema).__name__}")
    # A model of a schema's only part may stand alone.
    named: dict[Any, list[Any]] = dict(schema.parts)
    if len(named) == 1:
        (named[None],) = schema.parts.values()
    classes = schema.classes if schema._label else ()
    return Names(named, schema.levels, classes, schema.covariate_names)
