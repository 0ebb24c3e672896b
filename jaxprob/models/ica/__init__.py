"""Independent component analysis.

model.py     the model `ICA`, whose sources have one of the two densities in `densities.py`
family.py    the family `ica`, which whitens the rows and builds the solver of a method
state.py     the iterate of every method, and its passes over the rows
fastica.py, kurtosis.py, likelihood.py
             the three methods, each with a `begin` and a `step`
finalise.py  from the last iterate to a model and a status, with the help of `shapes.py`
entropy.py   the negentropy, for the measures of sources in `verbs/sources/`
"""
