"""Generalised linear models.

`model.py` has the model and its M-step, `e_step.py` its statistics, and `family.py` its start.
`responses.py` has all that differs between the distributions of a response.
"""
