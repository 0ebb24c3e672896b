"""Markov chains whose states are observed levels.

family.py       `markov_chain`: its fit by counting, and its start for EM
model.py        `MarkovChain`, and its M-step
e_step.py       the E-step, which mixtures of chains and missing values need
layout.py       the shapes of a chain's tables, and counting into them
recursions.py   the forward, backward and Viterbi passes, for sequences with gaps
"""
