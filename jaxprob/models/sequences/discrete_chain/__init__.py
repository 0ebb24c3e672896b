"""Markov chains whose states are observed levels."""
