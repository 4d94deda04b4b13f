"""Running jobs for the API, the batch runner and the server."""
