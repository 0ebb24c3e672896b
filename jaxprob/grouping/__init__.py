"""Splitting a sample into groups, from which the components of a model start.

`fresh.py` makes groups from nothing, by k-means, and `moves.py` changes those of a fitted model.
The files of this folder share these words:

- A *group* is the rows that one component starts from.
- *Slots* are the places for groups in an array. The first `k` are in use and the rest stay empty,
  so that several values of `k` can share a compiled program.
- `members` `(slots, rows)` is the weight that each group takes from each row.
- *Features* `(rows, f)` are the centred numbers that k-means sees of each row. A family chooses
  them, and they may hold NaN.
- A leading axis of `mixtures` counts the mixtures that are started from one sample at once, each
  with its own weights on the rows. It has length 1 unless the mixture is inside another model.
"""
