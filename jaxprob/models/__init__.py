"""Every model and its family, by the kind of data that it takes."""
