"""How a model declares its arrays, and all that follows from that declaration."""
