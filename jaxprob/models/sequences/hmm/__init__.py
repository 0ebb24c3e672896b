"""Hidden Markov models, which wrap any EM family of rows."""
