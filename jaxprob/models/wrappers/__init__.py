"""Models and families that are made of others: mixtures and products.

`imaginary_rows.py` and `kept_rows.py` hold the prior that a mixture or an HMM puts on components
that have none of their own.
"""
