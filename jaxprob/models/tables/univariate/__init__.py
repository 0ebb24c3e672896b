"""Families of independent columns, each made from a density of one number.

`family.py` builds a family from a user's functions, and `shipped.py` builds five with
`densities.py`. `model.py` maps the statistics and the M-step of `column.py` over the columns.
`information.py` gives Newton's steps their scale, and `record.py` names a family in a file.
"""
