"""Standard errors, the bootstrap and the likelihood-ratio test."""
