"""Families whose rows are sequences."""
