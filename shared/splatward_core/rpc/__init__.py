"""The client side of the server's protocol: messages, the connection, the local server and pairing."""
