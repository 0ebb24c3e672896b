"""What a model says about rows, and about its own columns."""
