"""The public solvers other than batch EM: k-means, gradient descent and online EM."""
