"""Data frames in and out, through narwhals, which is imported on first use."""
