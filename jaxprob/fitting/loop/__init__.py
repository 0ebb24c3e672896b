"""The loop that runs any solver, and the step of EM."""
