"""What a model says about rows and columns, and how far to trust it."""
