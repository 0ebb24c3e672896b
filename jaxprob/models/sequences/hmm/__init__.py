"""Hidden Markov models, which wrap any EM family of rows.

A row of an HMM's data is a whole sequence, and each *position* of it is a row for the emissions.
The files, from the top down:

    family.py       `hmm`, and its starts
    positions.py    the sample of positions that a start is made from
    model.py        `HMM`, and its M-step
    stationary.py   the M-step of transitions when the first state is stationary
    gated.py        `GatedHMM`, whose transitions depend on covariates
    e_step.py       the E-step, over that of the emissions
    recursions.py   forward-backward and Viterbi, on plain arrays
    arithmetic.py   their sums and products, in logarithms or in scaled probabilities
    lanes.py        the layout of sequences side by side, and their cutting into pieces
    pieces.py       the joining of those pieces
"""
