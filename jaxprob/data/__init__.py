"""From what the user holds to validated rows in chunks of fixed shape."""
