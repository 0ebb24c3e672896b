"""Refusing invalid data and warning of doubtful data, with the place of each fault."""
