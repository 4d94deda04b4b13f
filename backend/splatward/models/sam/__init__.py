"""Segment Anything (SAM)."""
