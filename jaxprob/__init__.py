"""Probabilistic models in JAX: families say what to fit, models are pytrees, and verbs are pure."""

import lazy_loader as _lazy_loader

# This import must come before that of any other module of the package. It notes the state of the
# source files, so that the cache on disk can tell when loaded code is older than they are.
from jaxprob.runtime import source as _source

# Each name in `__init__.pyi` is imported at its first use.
__getattr__, __dir__, _names = _lazy_loader.attach(__name__, *_source.public_names())
# These need extras, which `import *` must not.
__all__ = [name for name in _names if name not in ("plot", "sklearn", "testing")]
