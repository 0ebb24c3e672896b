"""Linear predictors and the priors of classes, which regressions, mixtures and HMMs share."""
