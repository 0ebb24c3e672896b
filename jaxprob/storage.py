"""`jaxprob.save` and `jaxprob.load`, which keep models, fits and schemas in files.

A file is an `.npz` archive of numbered arrays with a JSON header (`runtime/archive.py`). The header
describes the model as a tree of *nodes*, each of which is a model, a dict or the name of an array.
`_describe` makes that tree, and `_rebuild` reads it. `frames/record.py` does the same for schemas.
The format is described in `docs/saving.md`.

A model's *options* are its fields that the header holds as plain values. Its *titles* are the names
of the columns that it was fitted to. `_MODELS` has the package's model classes by name. `families`
are those that the user passed to `load`, with any inside them, and supply the classes and
univariate families that are the user's own.
"""

import dataclasses
import os
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import numpy as np

from jaxprob.frames.record import describe_schema, rebuild_schema
from jaxprob.frames.schema import Schema
from jaxprob.models.bayesian.dirichlet import (
    BayesianBernoulli,
    BayesianCategorical,
    BayesianMultinomial,
)
from jaxprob.models.bayesian.model import BayesianMixture
from jaxprob.models.bayesian.normal import BayesianGaussian
from jaxprob.models.bayesian.predictive import DirichletMultinomial, GammaPoisson, IndependentT
from jaxprob.models.bayesian.rates import BayesianPoisson
from jaxprob.models.ica.model import ICA
from jaxprob.models.kde.model import KDE
from jaxprob.models.sequences.discrete_chain.model import MarkovChain
from jaxprob.models.sequences.hmm.gated import GatedHMM
from jaxprob.models.sequences.hmm.model import HMM
from jaxprob.models.sequences.linear_gaussian.autoregression import Autoregression
from jaxprob.models.sequences.linear_gaussian.gaussian_chain import GaussianChain
from jaxprob.models.sequences.linear_gaussian.state_space.model import StateSpace
from jaxprob.models.tables.discrete.bernoulli import Bernoulli
from jaxprob.models.tables.discrete.categorical import Categorical
from jaxprob.models.tables.discrete.joint_table import JointTable
from jaxprob.models.tables.discrete.multinomial import Multinomial
from jaxprob.models.tables.discrete.poisson import Poisson
from jaxprob.models.tables.factors.model import FactorAnalyzer
from jaxprob.models.tables.gaussian.model import Gaussian
from jaxprob.models.tables.gaussian.student_t import StudentT
from jaxprob.models.tables.regression.model import Regression
from jaxprob.models.tables.univariate.family import univariate
from jaxprob.models.tables.univariate.model import Univariate
from jaxprob.models.tables.univariate.record import (
    UnknownFamily,
    describe_univariate,
    find_univariate,
    only_one,
)
from jaxprob.models.tables.zero_inflated.gated import GatedZeroInflated
from jaxprob.models.tables.zero_inflated.model import ZeroInflated
from jaxprob.models.wrappers.mixture.model import GatedMixture, Mixture, NoisyMixture
from jaxprob.models.wrappers.product import Product
from jaxprob.protocol.family import Family
from jaxprob.protocol.model import Model
from jaxprob.protocol.parameters.restriction import Restriction
from jaxprob.protocol.results.fit import Fit
from jaxprob.protocol.titles import titled, titles_of
from jaxprob.protocol.validation import checked_family, require_model
from jaxprob.protocol.verb import verb
from jaxprob.runtime.archive import FilePath, read_archive, write_archive
from jaxprob.runtime.numeric_options import families_in
from jaxprob.runtime.tracing import require_concrete

# The header's mark, which tells these files from checkpoints and from other archives.
_FORMAT = "jaxprob model"
# The version of the format that `save` writes, and the only one that `load` reads.
_VERSION = 1
# The arrays of a `Fit` that lie outside its model.
_FIGURES = (
    "log_likelihood",
    "steps",
    "history",
    "converged",
    "status",
    "restarts",
    "restarts_at_best",
)
# The package's models that have a format, by the name that a file gives them.
_MODELS: dict[str, Any] = {
    model.__name__: model
    for model in (
        *(Bernoulli, Categorical, FactorAnalyzer, Gaussian, GaussianChain, ICA, JointTable),
        *(HMM, KDE, MarkovChain, Mixture, Poisson, Product, StudentT),
        *(GatedMixture, NoisyMixture, Regression, Univariate),
        *(Autoregression, GatedHMM, Multinomial, StateSpace, ZeroInflated, GatedZeroInflated),
        *(BayesianMixture, BayesianGaussian, BayesianPoisson),
        *(BayesianBernoulli, BayesianCategorical, BayesianMultinomial),
        *(DirichletMultinomial, GammaPoisson, IndependentT),
    )
}


@verb
def save(path: FilePath, model: Model | Fit | Schema) -> None:
    """Write any model or `Fit`, nested or batched, or a `Schema`, to one `.npz` file at `path`.

    The file is replaced in one move, so a crash leaves the old one whole. It holds no pickle.

    >>> import tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     jp.save(f"{folder}/visits.npz", jp.Poisson([2.0]))
    """
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"save takes the path first, then the model, not a {type(path).__name__}")
    arrays: dict[str, np.ndarray] = {}
    if isinstance(model, Schema):
        content: dict[str, Any] = {"schema": describe_schema(model)}
    else:
        # A fit holds any prior from its search apart from its model, and so does the file.
        checked = require_model(model._plain_model if isinstance(model, Fit) else model)
        require_concrete(model, "a traced model cannot be saved: return it from jit or vmap first")
        content = {"model": _describe(checked, arrays)}
        if isinstance(model, Fit):
            content["fit"] = _describe({name: getattr(model, name) for name in _FIGURES}, arrays)
            content["made_with"] = model.made_with
            if model.fixed is not None:
                masks = _describe(model.fixed.masks, arrays)
                content["fixed"] = {"whole": model.fixed.whole, "masks": masks}
            if model.kept_prior:
                content["kept_prior"] = _describe(model.kept_prior, arrays)
    write_archive(path, {"format": _FORMAT, "version": _VERSION, **content}, arrays)


def _describe(node: object, arrays: dict[str, np.ndarray]) -> dict[str, Any]:
    """Return the header's node for a model, a dict or an array, and add its arrays to `arrays`.

    A model's static fields go into the node as options, and so does a strength, such as a
    pseudocount, that is one number or `None`. Its other fields become nodes in turn, unless they
    are `None`.
    """
    if isinstance(node, Mapping):
        return {"parts": [[name, _describe(part, arrays)] for name, part in node.items()]}
    if not isinstance(node, Model):
        name, array = f"array_{len(arrays)}", np.asarray(node)
        if array.dtype.kind not in "biuf":
            raise TypeError(f"a model holds arrays of numbers, and not of {array.dtype}")
        arrays[name] = array
        return {"array": name}
    kind = type(node)
    described: dict[str, Any] = {"type": kind.__name__, "options": {}, "fields": {}}
    described |= {"columns": titles} if (titles := titles_of(node)) else {}
    if _MODELS.get(kind.__name__) is not kind:
        if kind.__module__.startswith("jaxprob."):
            raise TypeError(f"{kind.__name__} is private to jaxprob, so it has no format")
        # Under another key, it is never taken for one of the package's with the same name.
        described["own_type"] = described.pop("type")
    for field in dataclasses.fields(node):  # type: ignore[arg-type]
        value = getattr(node, field.name)
        if field.metadata.get("static") or (
            "is_strength" in field.metadata and np.ndim(value) == 0
        ):
            described["options"][field.name] = _describe_option(field.name, value)
        # `vars` gives the field as it is held, which may differ from how the attribute shows it.
        elif vars(node)[field.name] is not None:
            described["fields"][field.name] = _describe(value, arrays)
    return described


def _describe_option(name: str, value: object) -> Any:
    """Return the `value` of the option `name` as JSON can hold it, or raise if it cannot.

    A tuple becomes a list, and a univariate family a dict. `_describe` puts the result in the
    model's node.
    """
    if isinstance(value, univariate):
        return describe_univariate(value)
    if isinstance(value, tuple):
        return [_describe_option(name, item) for item in value]
    if not isinstance(value, str | int | float | np.generic | None):
        raise TypeError(f"{name} cannot be saved: an option must be text, a number or a tuple")
    return value


@verb
def load(path: FilePath, families: Iterable[Family] = ()) -> Any:
    """Read a model, a `Fit` or a `Schema` that `save` wrote, with its values unchanged.

    Arrays of float64 come back as NumPy arrays unless float64 is enabled in JAX.

    A model of your own needs its family among `families`, alone or wrapped. Nothing that the file
    names is imported or run.

    >>> import tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     jp.save(f"{folder}/visits.npz", jp.Poisson([2.0]))
    ...     jp.load(f"{folder}/visits.npz").rates.tolist()
    [2.0]
    """
    families = [families] if isinstance(families, Family) else families
    known = [inner for family in families for inner in families_in(checked_family(family))]
    header, arrays = read_archive(path, _FORMAT)
    if header.get("version") != _VERSION:
        raise ValueError(
            f"{path} has format version {header.get('version')}, and this jaxprob reads version "
            f"{_VERSION}: upgrade jaxprob"
        )
    try:
        if "schema" in header:
            return rebuild_schema(header["schema"], known)
        model = require_model(_rebuild(header["model"], arrays, known))
        if "fit" not in header:
            return model
        made_with = _rebuild_option(header.get("made_with"), known)
        fit = Fit(model, **_rebuild(header["fit"], arrays, known), made_with=made_with)
        prior = _rebuild(header["kept_prior"], arrays, known) if "kept_prior" in header else None
        if fixed := header.get("fixed"):
            fixed = Restriction(tuple(fixed["whole"]), _rebuild(fixed["masks"], arrays, known))
        return fit._replace(kept_prior=prior, fixed=fixed)
    except UnknownFamily as error:
        raise ValueError(f"cannot open {path}: {error}") from None
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise ValueError(
            f"{path} describes no model that this jaxprob knows ({error!r}): it is damaged, or "
            "from a later release"
        ) from error


def _rebuild(node: dict[str, Any], arrays: dict[str, np.ndarray], families: list[Family]) -> Any:
    """Return the model, dict or array that `_describe` turned into `node` and `arrays`.

    A model of the user's own class is found by its name among the `model_class` of the `families`.
    """
    if "parts" in node:
        return {name: _rebuild(part, arrays, families) for name, part in node["parts"]}
    if "array" in node:
        array = arrays[node["array"]]
        # JAX would round float64 unless that is enabled, so such an array stays NumPy's.
        is_exact = jax.dtypes.canonicalize_dtype(array.dtype) == array.dtype
        return jax.device_put(array) if is_exact else array
    fields = {name: _rebuild(field, arrays, families) for name, field in node["fields"].items()}
    fields |= {name: _rebuild_option(option, families) for name, option in node["options"].items()}
    titles = {path: tuple(names) for path, names in node.get("columns", {}).items()}
    if "type" in node:
        return titled(_MODELS[node["type"]](**fields), titles)
    # `Family` declares `model_class` with no value, and only a user's own family sets it.
    classes = {family.model_class for family in families if hasattr(family, "model_class")}
    name = node["own_type"]
    kind = only_one({candidate for candidate in classes if candidate.__name__ == name}, repr(name))
    if fields.keys() - {field.name for field in dataclasses.fields(kind)}:
        raise UnknownFamily(f"its {name} has the fields {list(fields)}, and yours lacks some")
    return titled(kind(**fields), titles)


def _rebuild_option(value: object, families: list[Family]) -> Any:
    """Undo `_describe_option`: a list was a tuple, and a dict was a univariate family.

    The result is the value that a model's constructor takes. A univariate family of the user's own
    is found among `families`.
    """
    if isinstance(value, list):
        return tuple(_rebuild_option(item, families) for item in value)
    return find_univariate(value, families) if isinstance(value, dict) else value
