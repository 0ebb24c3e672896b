"""The default search of a mixture or an HMM. `rounds.py` is the place to start reading."""
