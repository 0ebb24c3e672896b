"""Loops, branches and blocks of rows, which keep traced code small and its memory bounded."""
