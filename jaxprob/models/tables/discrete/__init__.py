"""Families of levels and counts."""
