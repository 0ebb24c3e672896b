"""Probabilistic models in JAX: families say what to fit, models are pytrees, and verbs are pure."""

import lazy_loader as _lazy_loader

# Each name in `__init__.pyi` is imported at its first use.
__getattr__, __dir__, _names = _lazy_loader.attach_stub(__name__, __file__)
# These need extras, which `import *` must not.
__all__ = [name for name in _names if name not in ("plot", "sklearn", "testing")]
