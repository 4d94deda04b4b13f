"""Presents the results of `evaluation`, as sentences and as HTML pages."""
