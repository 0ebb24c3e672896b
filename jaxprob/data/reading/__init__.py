"""Turning the containers that users hold into arrays of the right shape, on the device.

`loading.py` shows the steps for data in memory, and `chunker.py` those for a stream.
"""
