"""Changes of units and coordinates that a fit makes to its data, and undoes at the end."""
