"""Turning the containers that users hold into arrays of the right shape."""
