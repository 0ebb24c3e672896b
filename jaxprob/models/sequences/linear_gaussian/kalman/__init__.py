"""Kalman's filter and smoother in square-root form, for any linear-Gaussian chain of states.

    dynamics.py       the records that describe a chain and its sensor, and the chain with no data
    lanes.py          small matrices, one for each sequence, side by side on the last axis
    observations.py   the data and the loadings, whitened by the noise and with the gaps taken out
    filtering.py      the forward pass
    smoothing.py      the backward pass
    system.py         `System`, through which the models and the verbs use all of these

No covariance is ever found as a difference of two others. A state is written as its mean plus a
root times standard normal *units*, and both passes only rotate those units. So the results hold in
float32 under a first state that is 1e12 times as vague as the noise, and with singular noise.
"""
