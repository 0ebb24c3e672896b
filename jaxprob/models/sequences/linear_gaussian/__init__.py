"""Autoregressions, Gaussian chains and state-space models.

The first two each have a file for the model, the E-step and the family. The third has the folder
`state_space/`. They share these:

    kalman/             the filter and the smoother, on plain arrays
    lag_regression.py   the regression of an observed series on its past, accurate in float32
    least_squares.py    the regression on hidden states, and the noise and first state of all three
    marginals.py        the normal distributions that the verbs return
"""
