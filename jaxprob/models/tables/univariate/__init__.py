"""Families of independent columns, each made from a density of one number."""
