"""Arrays in, arrays out. Nothing here knows about models, and every other folder may use it.

Shapes are written with `rows` for observations, `d` for columns and `k` for components or groups.
`...` stands for any leading axes.
"""
