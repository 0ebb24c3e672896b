"""Models of levels and counts.

`bernoulli.py` and `categorical.py` have independent columns of levels, and share `levels.py`.
`joint_table.py` has a probability for each whole row, and rests on `table.py` and `row_index.py`.
`poisson.py` and `multinomial.py` are for counts. `sparse.py` helps with sparse rows.
"""
