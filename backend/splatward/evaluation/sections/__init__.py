"""One module for each section of an evaluation report."""
