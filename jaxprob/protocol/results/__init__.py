"""What solvers return, and what a solver is."""
