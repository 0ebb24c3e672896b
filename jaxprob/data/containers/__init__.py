"""Validated data as solvers take it: `Rows` in memory, and a `Stream` of them.

Start at `rows.py`. `ragged.py` and `sparse_rows.py` hold its subclasses. `row_programs.py` and
`portions.py` compile functions of rows, for several devices or several cores.
"""
