"""Models and schemas in files. The format is described in `docs/saving.md`."""

import dataclasses
import os
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jaxprob.compose.gating import GatedMixture
from jaxprob.compose.hmm.model import HMM
from jaxprob.compose.mixture import Mixture
from jaxprob.compose.product import Product
from jaxprob.core.archive import FilePath, read_archive, write_archive
from jaxprob.core.parameters import require_model
from jaxprob.core.protocol import Model
from jaxprob.core.pytree import is_traced
from jaxprob.core.verbs import verb
from jaxprob.density.model import KDE
from jaxprob.families.discrete.bernoulli import Bernoulli
from jaxprob.families.discrete.categorical import Categorical
from jaxprob.families.discrete.joint_table import JointTable
from jaxprob.families.discrete.poisson import Poisson
from jaxprob.families.factors.model import FactorAnalyzer
from jaxprob.families.gaussian.model import Gaussian
from jaxprob.families.gaussian.student_t import StudentT
from jaxprob.families.regression import Regression
from jaxprob.frames.record import describe_schema, rebuild_schema
from jaxprob.frames.schema import Schema
from jaxprob.markov.discrete_chain import MarkovChain
from jaxprob.markov.gaussian_chain import GaussianChain
from jaxprob.sources.model import ICA

_FORMAT, _VERSION = "jaxprob model", 1
_MODELS: dict[str, Any] = {
    model.__name__: model
    for model in (
        *(Bernoulli, Categorical, FactorAnalyzer, Gaussian, GaussianChain, ICA, JointTable),
        *(HMM, KDE, MarkovChain, Mixture, Poisson, Product, StudentT),
        *(GatedMixture, Regression),
    )
}


@verb
def save(path: FilePath, model: Model | Schema) -> None:
    """Write any model, nested or batched, or a `Schema`, to one `.npz` file at exactly `path`.

    The file is replaced in one move, so a crash leaves the old one whole. It holds no pickle.

    >>> import tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     jp.save(f"{folder}/visits.npz", jp.Poisson([2.0]))
    """
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"save takes the path first, then the model, not a {type(path).__name__}")
    arrays: dict[str, np.ndarray] = {}
    if isinstance(model, Schema):
        content = {"schema": describe_schema(model)}
    elif is_traced(require_model(model)):
        raise ValueError("a traced model cannot be saved: return it from jit or vmap first")
    else:
        content = {"model": _describe(model, arrays)}
    write_archive(path, {"format": _FORMAT, "version": _VERSION, **content}, arrays)


def _describe(node: Any, arrays: dict[str, np.ndarray]) -> dict[str, Any]:
    if isinstance(node, Mapping):
        return {"parts": [[name, _describe(part, arrays)] for name, part in node.items()]}
    if not isinstance(node, Model):
        name, array = f"array_{len(arrays)}", np.asarray(node)
        if array.dtype.kind not in "biuf":
            raise TypeError(f"a model holds arrays of numbers, and not of {array.dtype}")
        arrays[name] = array
        return {"array": name}
    if _MODELS.get(type(node).__name__) is not type(node):
        raise TypeError(
            f"{type(node).__name__} is not one of jaxprob's models, so it has no format"
        )
    described: dict[str, Any] = {"type": type(node).__name__, "options": {}, "fields": {}}
    for field in dataclasses.fields(node):  # type: ignore[arg-type]
        value = getattr(node, field.name)
        if field.metadata.get("static"):
            described["options"][field.name] = value
        elif value is not None:
            described["fields"][field.name] = _describe(value, arrays)
    return described


@verb
def load(path: FilePath) -> Any:
    """Read a model or a `Schema` that `save` wrote, with its values unchanged.

    Arrays of float64 come back as NumPy arrays unless float64 is enabled in JAX.

    >>> import tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     jp.save(f"{folder}/visits.npz", jp.Poisson([2.0]))
    ...     jp.load(f"{folder}/visits.npz").rates.tolist()
    [2.0]
    """
    header, arrays = read_archive(path, _FORMAT)
    if header.get("version") != _VERSION:
        raise ValueError(
            f"{path} has format version {header.get('version')}, and this jaxprob reads version "
            f"{_VERSION}: upgrade jaxprob"
        )
    try:
        if "schema" in header:
            return rebuild_schema(header["schema"])
        return require_model(_rebuild(header["model"], arrays))
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise ValueError(
            f"{path} describes no model that this jaxprob knows ({error!r}): it is damaged, or "
            "from a later release"
        ) from error


def _rebuild(node: dict[str, Any], arrays: dict[str, np.ndarray]) -> Any:
    if "parts" in node:
        return {name: _rebuild(part, arrays) for name, part in node["parts"]}
    if "array" in node:
        array = arrays[node["array"]]
        is_exact = jax.dtypes.canonicalize_dtype(array.dtype) == array.dtype
        return jax.device_put(array) if is_exact else array
    fields = {name: _rebuild(field, arrays) for name, field in node["fields"].items()}
    return _MODELS[node["type"]](**fields, **node["options"])
