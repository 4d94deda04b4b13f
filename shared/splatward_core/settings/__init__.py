"""The settings of each job, declared once for the command line, the Python API, requests and Blender."""
