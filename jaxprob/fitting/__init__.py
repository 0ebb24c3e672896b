"""The driver, and the solvers that work through the protocol alone."""
