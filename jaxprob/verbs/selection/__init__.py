"""Information criteria, and `select`, which ranks families by them."""
