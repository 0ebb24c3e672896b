"""The model protocol, data and its checks, results and the solver loop."""
