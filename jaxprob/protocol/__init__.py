"""The protocol, results, compiled programs, and checks on arguments."""
