"""The sets that parameters are confined to, and how to check them and move within them."""
