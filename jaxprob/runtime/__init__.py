"""Compiled programs and their caches, and the code that serves both the host and a trace."""
