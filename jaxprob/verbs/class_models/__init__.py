"""What follows the fit of a model with classes: ordering them, checking them, and relating them."""
