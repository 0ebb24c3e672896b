"""The verbs: public functions that take a model or a family, and data.

A *model* is a distribution with its parameters, and a *family* says what kind of model to fit.
Users call a verb as `jaxprob.log_prob(model, x)`, and it works on any model that has the methods it
needs. The verbs that only fit are in `fitting/`, and those for chains and series are in `markov/`.

- `scoring.py`, `sampling.py` and `imputation.py` score, classify, draw and complete rows.
- `moments.py`, `columns.py` and `jacobian.py` derive moments, other models and a Jacobian.
- `latent.py` goes between rows and their factors, and `sources/` works on the sources of ICA.
- `selection/` compares models and families, and `uncertainty/` gives errors and tests.
- `adjustments.py`, `classes.py`, `covariates.py` and `positions.py` hold steps that verbs share.

Most verbs have the same form. The public function is marked `@verb` (`protocol/verb.py`). It checks
its arguments, and loads the data as `Rows` (`data/containers/rows.py`): validated arrays, padded to
one of a few sizes so that a new number of rows compiles nothing. A private *program*, which is a
function that is compiled and cached (`runtime/programs.py`), then does the arithmetic, on one
*block* of rows at a time.

Under a user's `jit` or `vmap` the arguments are *traced*, and their values cannot be read. A bad
value, which would otherwise raise, then shows in the result as NaN, or as -1 in integers.
"""
