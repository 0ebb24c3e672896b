"""Independent component analysis: three methods on one whitening."""
