"""Extra zeros: beside those of a count, or as a hurdle before a continuous measurement.

Each entry is an *extra* zero with some probability, and otherwise comes from a *base* model.
There are two cases, each with its own E-step:

- A base of measurements gives no zeros, so every zero is extra. This is a *hurdle*. The base sees
  the zeros as missing values, and may have dependent columns.
- A base of counts has zeros of its own, so whether a zero is extra is hidden. Each entry then has
  its own weight in the base's statistics, and the base is run one column at a time.

That probability is constant in a `ZeroInflated` (`model.py`), and follows the covariates in a
`GatedZeroInflated` (`gated.py`).
"""
