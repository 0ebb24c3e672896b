"""The verbs, written against the model protocol alone."""
