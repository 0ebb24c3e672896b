"""Mahalanobis distances and the moments that refit them, for `k` ellipsoids at once."""

from jax import Array

from jaxprob.numerics.forms.base import Distances, Form, Moments
from jaxprob.numerics.forms.centred import DiagonalForm, FullForm
from jaxprob.numerics.forms.expanded import ExpandedDiagonalForm, ExpandedFullForm
from jaxprob.numerics.forms.gapped import GappedForm

__all__ = ["Distances", "Form", "Moments", "choose_form"]


def choose_form(mean: Array, spread: Array, *, gaps: bool, shortcut: bool, hard: bool) -> Form:
    """The form for means `(k, d)` and covariances `(k, d, d)` or variances `(k, d)`.

    With `hard`, a gap is set to its mode and then treated as observed.
    """
    k, d = mean.shape
    if spread.ndim == 2:
        if shortcut and k > 1 and not (gaps and hard):
            return ExpandedDiagonalForm(mean, spread, gaps)
        return DiagonalForm(mean, spread, gaps, hard)
    if gaps:
        return GappedForm(mean, spread, hard)
    # The d * d / 2 features of a row pay only when enough components share them.
    if shortcut and d <= min(8 * k, 128):
        return ExpandedFullForm(mean, spread)
    return FullForm(mean, spread)
