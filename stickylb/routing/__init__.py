"""Where a client belongs: the ring, client keys and the router. No I/O."""
