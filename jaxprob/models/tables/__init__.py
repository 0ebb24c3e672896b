"""The families of rows that EM fits."""
