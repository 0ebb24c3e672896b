"""Fitting: from a family and checked data to a `Fit`.

`fit.py` has the public verbs, and `pipeline.py` shows the stages of a fit in order. `loop/` runs
any solver, `acceleration/` extrapolates the steps of EM, `search/` looks for the best optimum of a
mixture or an HMM, and `solvers/` has the public solvers other than batch EM.
"""
