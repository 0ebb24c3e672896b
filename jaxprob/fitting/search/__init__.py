"""The default search of a mixture or an HMM. `rounds.py` is the place to start reading.

`fitting/pipeline.py` calls `setup.py`, `rounds.py`, `winner.py` and `release.py`, in that order.

- A *run* is EM from one start. A *fresh* start comes from k-means on a sample of the rows. A *move*
  makes a start from the *leader*, the best optimum so far, by dropping one component and splitting
  another.
- A *round* makes a few starts and *races* them: all take a *burst* of steps, those that lag are
  dropped, and so on. The runs that step side by side in one program are its *lanes*.
- The *merit* of a run is its log-likelihood, less the whole cost of the search's prior
  (`fitting/shrinkage.py`). Its *pace* is about the gain of a recent step. Its *faults* are its
  empty components, and its variances on the *floor*, which is the least that an M-step allows.
- `k` counts the components, and `slots` counts them with any spare ones that `select` has added.
  *Members* `(1, slots, rows)` are the weights that each of them takes from each sampled row.
"""
