"""Compiled programs and their caches, and the code that serves both the host and a trace.

`programs.py` and `tracing.py` are the places to begin. The folder also has the helpers that every
layer needs, for checking options, printing and writing files.
"""
