"""HTTP/1 on connections: a client's, a backend's, and what changes in a head between them."""
