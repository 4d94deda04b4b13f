"""Measures what a protection or an edit has done to an asset, with no file or network I/O. See `pipeline.py`."""
