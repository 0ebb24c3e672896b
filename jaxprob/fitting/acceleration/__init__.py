"""Extrapolating the steps of EM, so that a fit needs fewer passes over the data."""
