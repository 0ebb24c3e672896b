"""Factor analysis and probabilistic PCA.

`model.py` has their one model, and `families.py` their two families, which `starts.py` serves.
`e_step.py` and `expanded.py` have the arithmetic of EM. `rotation.py` and `oblique.py` rotate the
factors of a fitted model.
"""
