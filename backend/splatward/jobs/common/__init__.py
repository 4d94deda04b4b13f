"""Input and output code that several jobs share."""
