"""Paint-over, recoloring, part selection and prompt edits. This package reads no files and opens no sockets."""
