"""Bayesian mixtures, which variational EM fits, and which leave unused the components they lack.

- `family.py` and `model.py` hold the mixture, and `merging.py` the merges within its M-step.
- `conjugate.py` is the base of the posteriors over one part of the data. `normal.py`,
  `dirichlet.py` and `rates.py` are those of Gaussians, of probabilities and of Poisson rates.
- `normal_prior.py` scales the prior of Gaussians to the data.
- `predictive.py` has the distributions of a new row, and `marginals.py` the credible intervals.
"""
