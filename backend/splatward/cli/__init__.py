"""The command line. It parses arguments, calls the API and prints. Importing it does not load torch."""

from .main import main

__all__ = ["main"]
