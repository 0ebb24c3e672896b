"""Every name, argument and default of a release is still there.

`python -m tests.test_released` prints the record of the package that it imports.
"""

import dataclasses
import enum
import importlib
import inspect
import json
import re
from pathlib import Path

import pytest

MODULES = "jaxprob", "jaxprob.markov", "jaxprob.montecarlo", "jaxprob.plot", "jaxprob.sklearn"
RECORDS = sorted((Path(__file__).parent / "released").glob("*.json"))
# CHANGELOG.md gives the argument that brings back each old result.
NEW_DEFAULTS = {"method='hessian'": "method='auto'", "tol=1e-06": "tol=None"}
NEW_DEFAULTS |= {"exact=True": "exact=None"}
NEW_DEFAULTS |= {f"{name}={n}": f"{name}=None" for name in ("restarts", "n_init") for n in (1, 5)}


def arguments_of(function):
    """Each argument as `name`, `name=default`, `*name` or `**name`; `*` where keywords begin."""
    signature = inspect.signature(function)
    bare = [own.replace(annotation=own.empty) for own in signature.parameters.values()]
    marks = [re.sub(" at 0x[0-9a-f]+", "", str(argument)) for argument in bare]
    keywords = [own.kind == own.KEYWORD_ONLY for own in bare]
    return (
        [*marks[: keywords.index(True)], "*", *marks[keywords.index(True) :]]
        if any(keywords)
        else marks
    )


def members_of(cls):
    fields = (
        [field.name for field in dataclasses.fields(cls)] if dataclasses.is_dataclass(cls) else []
    )
    own = [
        name for base in cls.__mro__ if base.__module__.startswith("jaxprob") for name in vars(base)
    ]
    names = sorted({name for name in fields + own if not name.startswith("_")})
    # scikit-learn generates the `set_*_request` methods, and they follow its version.
    return {name: getattr(cls, name, None) for name in names if not name.endswith("_request")}


def record():
    """From each public name to its arguments, an enum's number, or `None` for an attribute."""
    found = {}
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            value, path = getattr(module, name), f"{module.__name__}.{name}"
            if isinstance(value, enum.EnumType):
                found |= {f"{path}.{own}": int(flag) for own, flag in value.__members__.items()}
            elif inspect.ismodule(value) or (inspect.isclass(value) and issubclass(value, Warning)):
                found[path] = None
            else:
                found[path] = arguments_of(value)
                for own, member in members_of(value).items() if inspect.isclass(value) else ():
                    is_method = inspect.isfunction(member)
                    found[f"{path}.{own}"] = arguments_of(member) if is_method else None
    return found


def split(arguments):
    """The positional arguments in order, and the keyword-only ones."""
    cut = arguments.index("*") if "*" in arguments else len(arguments)
    return arguments[:cut], set(arguments[cut + 1 :])


@pytest.mark.parametrize("path", RECORDS, ids=lambda path: path.stem)
def test_a_program_written_for_a_release_keeps_working(path):
    released, current = json.loads(path.read_text()), record()
    assert not released.keys() - current.keys()
    for name, old in released.items():
        if not isinstance(old, list):
            assert current[name] == old, name
            continue
        old = [new if (new := NEW_DEFAULTS.get(each)) in current[name] else each for each in old]
        now = [each.removesuffix("=required") for each in current[name]]
        (old_places, old_keywords), (places, keywords) = split(old), split(now)
        assert places[: len(old_places)] == old_places, name
        added = {*places[len(old_places) :], *keywords}
        assert old_keywords <= added, name
        assert all("=" in own for own in added - old_keywords), name


if __name__ == "__main__":
    lines = [f"{json.dumps(name)}: {json.dumps(value)}" for name, value in record().items()]
    print("{\n" + ",\n".join(lines) + "\n}")
