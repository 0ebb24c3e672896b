"""`jaxprob.schema`, which reads a frame's columns to make its `Schema`.

A column may have a *role*: the label, a covariate, the state of a chain, or the id or the time of a
*long* frame, whose rows are positions of sequences. Each other column gets a *kind*
(`frames/proposal.py`), and the columns of one kind form one *part* of a product. The files that
need narwhals, which is optional, are imported inside the functions.

A `Column` (`frames/column.py`) records one column's name, kind and levels, which are its distinct
values. A `Timeline` (`frames/timeline.py`) names the columns of ids and times. Once `schema` has
wrapped it, `frame` is a narwhals frame. `SHIPPED` maps the names of the package's univariate
families to their constructors.
"""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from jaxprob.data.reading.conversion import require_split
from jaxprob.frames.schema import Schema, require_columns, wrap
from jaxprob.models.sequences.discrete_chain.family import markov_chain
from jaxprob.models.tables.discrete.bernoulli import bernoulli
from jaxprob.models.tables.discrete.categorical import categorical
from jaxprob.models.tables.discrete.poisson import poisson
from jaxprob.models.tables.gaussian.family import gaussian
from jaxprob.models.tables.univariate.family import univariate
from jaxprob.models.tables.univariate.shipped import SHIPPED
from jaxprob.models.wrappers.product import product
from jaxprob.protocol.family import Family
from jaxprob.protocol.validation import checked_family

if TYPE_CHECKING:
    from jaxprob.frames.column import Column


def schema(
    frame: Any,
    *,
    label: Any = None,
    kinds: Mapping[Any, str | univariate] | str | univariate | None = None,
    measurements: Family | None = None,
    pseudocount: float = 0.0,
    sequence: Any = None,
    time: Any = None,
    state: Any = None,
    step: Any = None,
    covariates: Any = (),
    counts: Family | None = None,
) -> Schema:
    """Propose a `product` family for a pandas or polars frame. Needs the `frames` extra.

    The family has a part for each kind of column. Text and categorical columns are `"category"`,
    and so are scales: whole numbers up to 10 that end more sharply than counts do. Booleans, and
    numbers that are all 0 or 1, are `"flag"`. Other whole numbers from 0, with a median of at most
    20 and a variance of at least half their mean, are `"count"`. The rest are `"measurement"`.
    Print the result to check it.

    Args:
        frame: the columns to model; leave out identifiers and weights. Empty ones are ignored.
        label: the name of a column of classes, which is kept out of the family.
        kinds: a kind for each named column, or one for all, in place of the proposal. A kind may
            also be a `univariate` family, or the name of one of the package's, such as `"gamma"`.
        measurements: the family of all the measurements together; `gaussian()` by default.
        pseudocount: for the flags and the categories, or the chain.
        sequence: for a long frame, the column of ids. The data is then sequences, in the sorted
            order of the ids, for `hmm(table.family, k)`; and `label` names states.
        time: the column that orders each sequence; by default, the rows' own order does.
        state: a column of observed states. The family is then their `markov_chain`, and the other
            columns are left out.
        step: the time between positions: a number, or for dates a timedelta or text such as
            `"month"` or `"15min"`. A time without a row is then a missing value. By default, and
            with `"any"`, each row is one step after the last.
        covariates: the names of columns that are kept out of the family, for `Schema.covariates`.
        counts: the family of the counts; `poisson()` by default.

    >>> import pandas as pd
    >>> frame = pd.DataFrame({"size": [1.5, 2.5, None], "color": ["red", None, "red"]})
    >>> table = jp.schema(frame)
    >>> fit = jp.fit(jax.random.key(0), table.family, table.encode(frame))
    >>> table.impute(fit.model, frame)
       size color
    0   1.5   red
    1   2.5   red
    2   2.0   red
    """
    from jaxprob.frames.column import Column
    from jaxprob.frames.covariates import describe_covariate
    from jaxprob.frames.timeline import Timeline

    frame = wrap(frame)
    require_columns(frame, [name for name in (sequence, time) if name is not None])
    timeline = Timeline.of(frame, sequence, time, step)
    covariates = [covariates] if isinstance(covariates, str) else list(covariates)
    roles = [*timeline.columns, *covariates, *(role for role in (label, state) if role is not None)]
    if len(set(roles)) < len(roles):
        raise ValueError(f"a column can have only one role, and these have one each: {roles}")
    require_columns(frame, roles)
    predictors = tuple(describe_covariate(frame.get_column(title)) for title in covariates)
    if timeline.columns or state is not None:
        # Only the errors and warnings about ids and times are wanted here.
        timeline.place(frame, may_warn=True)
    if state is not None:
        if any(option is not None for option in (label, kinds, measurements, counts)):
            raise ValueError(
                "state= gives a chain, which takes no label, kinds, measurements or counts"
            )
        column = Column.describe(frame.get_column(state), "category", is_proposed=True)
        chain = markov_chain(len(column.levels), pseudocount=pseudocount, names=column.titles)
        return Schema(
            family=chain,
            _columns=(column,),
            _label=None,
            _backend=frame.implementation.value,
            _timeline=timeline,
            _covariates=predictors,
        )
    names = _names_to_model(frame, roles, kinds)
    kinds = (
        dict.fromkeys(names, kinds) if isinstance(kinds, str | univariate) else dict(kinds or {})
    )
    # A lone column may be a whole table that was read with the wrong separator.
    if len(frame.columns) == 1 and frame.columns[0] not in kinds:
        require_split(frame.columns[0])
    require_columns(frame, [*kinds, *([] if label is None else [label])])
    if not names or not len(frame):
        raise ValueError(f"the frame has no {'rows' if names else 'columns to model'}")
    columns, univariates = _describe_columns(frame, names, kinds)
    sizes = [len(column.levels) for column in columns if column.kind == "category"]
    families: dict[str, Family] = {
        **univariates,
        "measurement": gaussian() if measurements is None else checked_family(measurements),
        "count": poisson() if counts is None else checked_family(counts),
        "flag": bernoulli(pseudocount),
        "category": categorical(sizes or 1, pseudocount),
    }
    return Schema(
        family=product(**{column.kind: families[column.kind] for column in columns}),
        _columns=columns,
        _label=None if label is None else Column.of_classes(frame.get_column(label)),
        _backend=frame.implementation.value,
        _timeline=timeline if timeline.columns else None,
        _covariates=predictors,
    )


def _names_to_model(frame: Any, roles: list[Any], kinds: Any) -> list[Any]:
    """Return the names of the columns that the family covers: all but those named in `roles`.

    `kinds` is the user's argument to `schema`. A column that holds nothing is left out too, unless
    that is a dict that names it.
    """
    from jaxprob.frames.values import is_missing

    names = [name for name in frame.columns if name not in roles]
    is_empty = {name: len(frame) and is_missing(frame.get_column(name)).all() for name in names}
    asked_for = kinds if isinstance(kinds, Mapping) else ()
    return [name for name in names if name in asked_for or not is_empty[name]]


def _describe_columns(
    frame: Any, names: list[Any], kinds: dict[Any, Any]
) -> tuple[tuple["Column", ...], dict[str, Family]]:
    """Return a `Column` for each of `names`, and the univariate families that they use, by name.

    `kinds` has the user's choice for some columns, and the others get a proposed kind. Where the
    choice is a univariate family, its name becomes the column's kind, and so the name of a part.
    """
    from jaxprob.frames.column import KINDS, Column
    from jaxprob.frames.proposal import propose_kinds

    proposed = propose_kinds([frame.get_column(name) for name in names if name not in kinds])
    chosen: dict[Any, Any] = {
        name: kind for name, kind in kinds.items() if isinstance(kind, Family) or kind in SHIPPED
    }
    chosen = {name: _as_family(kind) for name, kind in chosen.items()}
    univariates = {family.name: family for family in chosen.values()}
    if len(univariates) < len(set(chosen.values())) or univariates.keys() & set(KINDS):
        raise ValueError(f"the families in kinds need different names, and none of {KINDS}")
    kind_of: dict[Any, Any] = proposed | kinds
    columns = tuple(
        Column(title, chosen[title].name)
        if title in chosen
        else Column.describe(frame.get_column(title), kind_of[title], title in proposed)
        for title in names
    )
    return columns, univariates


def _as_family(kind: Any) -> Family:
    """Return the univariate family that `kind` is, or the package's own that it names.

    `kind` is one of the user's choices in `kinds=`, which then models that column.
    """
    if isinstance(kind, Family) and not isinstance(kind, univariate):
        raise TypeError(f"a kind must be a univariate family: pass {kind} as measurements=")
    return SHIPPED[kind]() if isinstance(kind, str) else kind
