"""Validated data as solvers take it: `Rows` in memory, and a `Stream` of them."""
