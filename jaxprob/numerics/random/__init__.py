"""Random draws that are exact and quick to compile."""
