"""The release that the add-on, the core and the backend share."""

__version__ = "0.2.0"
