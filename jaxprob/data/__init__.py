"""Turning what the user holds into validated rows, in chunks of a fixed shape.

Data goes through the folders in this order. Start at `reading/loading.py`.

1. `reading/` converts lists, frames, sparse matrices and batches into arrays on the device. It asks
   `layouts/` for whatever differs between tables and sequences.
2. `checking/` refuses invalid values, and warns of doubtful ones.
3. `containers/` holds the result, as `Rows` or a `Stream` of them, and walks over it in blocks.
4. A fit then changes its units with `transforms/`, and draws samples of it with `subsets/`.

These words have the same meaning in all of them:

- A *row* is one example: a line of a table, or a whole sequence. An *observation* is a line of a
  table, or one *position* of a sequence.
- A *part* is an array that has a `Support` (`protocol/support.py`): the values, or each named array
  of a product's values; then any covariates; then any labels of hidden states.
- A *chunk* is the rows that are on the device together, and a *block* is the slice of a chunk that
  a model sees at once.
- The *capacity* of a chunk counts its rows with their padding, which lets data of different sizes
  share compiled programs.
- A *pool* holds the entries of all rows end to end. Sparse rows lie in one, and so do *packed*
  sequences, which are too uneven to be padded to the longest.
- The *owner* is the family, model or bare `Support` that the data is read for.
"""
