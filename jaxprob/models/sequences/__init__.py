"""Models of sequences: hidden Markov models, discrete chains and linear-Gaussian series."""
