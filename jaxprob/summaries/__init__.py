"""Named tables of a model's parameters and of how well it fits."""
