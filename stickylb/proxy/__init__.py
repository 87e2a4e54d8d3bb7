"""The request path. `exchange` has the life of a request, and `tcp` that of a TCP connection."""
