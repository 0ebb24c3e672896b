"""Autoregressions, Gaussian chains and state-space models.

Each model has a file, and another for its E-step. The family `autoregression` has a third. They
share these:

    kalman.py           the filter and the smoother, on plain arrays
    lag_regression.py   the regression of an observed series on its past, accurate in float32
    least_squares.py    the regression on hidden states, and the noise and first state of all three
    marginals.py        the normal distributions that the verbs return
"""
