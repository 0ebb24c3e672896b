"""Measures of separated sources, and the direction of cause."""
