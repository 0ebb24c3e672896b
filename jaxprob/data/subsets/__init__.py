"""Subsamples, excerpts and bootstrap resamples of validated data."""
