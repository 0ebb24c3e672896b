"""Information criteria, and `select`, which ranks families by them.

- `criteria.py` has the verbs `aic`, `bic`, `icl` and `parameter_count`.
- `select.py` has the verb `select`, and `result.py` has the table that it returns.
- `race.py` decides how much search each family gets.
- `ranking.py` and `spurious.py` discount a likelihood that a too narrow component has inflated.
- `shared_programs.py` pads mixtures, so that those of different sizes are compiled only once.
"""
