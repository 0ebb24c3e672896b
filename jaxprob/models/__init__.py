"""One family to a file, with the kernels that several of them share."""
