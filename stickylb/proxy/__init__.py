"""The traffic. `exchange` follows one request from socket to socket, and `tcp` one connection."""
