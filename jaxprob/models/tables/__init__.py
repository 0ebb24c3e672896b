"""The models of tables `(rows, d)` that EM fits, and their families.

Each model defines its E-step and M-step for all its components and a whole block of rows at once,
as `protocol/model.py` describes. Only `univariate/` works one row at a time, as a user's model
does.
"""
