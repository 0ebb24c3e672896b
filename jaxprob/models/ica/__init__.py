"""Independent component analysis, measures of sources, and the direction of cause."""
