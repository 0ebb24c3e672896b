"""Data frames in and out, through narwhals, which is imported on first use.

`inspection.py` reads a frame and makes its `Schema` (`schema.py`), and `record.py` saves one. Those
three must import without narwhals, which is optional, so they import the other files only inside
their functions.
"""
