"""Autoregressions, Gaussian chains and state-space models."""
