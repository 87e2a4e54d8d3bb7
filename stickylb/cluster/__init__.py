"""What balancers know, and how they come to agree. Only `transport` and `stream` do I/O."""
