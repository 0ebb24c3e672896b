"""Fits in which some parameters are fixed. `fit.py` is the place to start reading."""
