"""The verbs that judge, edit and order the sources that ICA finds.

- `measures.py` says how far columns are from Gaussian, and how alike two separations are.
- `editing.py` tests which sources are stable, and takes chosen ones out of a signal.
- `causes.py` finds a causal order of the columns, which also relies on non-Gaussian noise.
"""
