"""The Gaussian and Student's t, and the quadratic forms that they share."""
