"""Every model and its family, by the kind of data that it takes.

    tables/          models of the rows of a table: Gaussians, counts, levels, factors, regressions
    sequences/       chains, linear Gaussian series and hidden Markov models
    wrappers/        mixtures and products, which are made of other models
    ica/, kde/       models that have their own solvers, and are not fitted by EM
    class_priors.py  the weights of classes, which mixtures and HMMs share

`protocol/model.py` says what the engine asks of each.
"""
