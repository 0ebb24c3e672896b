"""Splitting a sample into groups, from which the components of a model start."""
