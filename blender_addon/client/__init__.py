"""The client side of the backend: installing it, starting it and running jobs on it."""
