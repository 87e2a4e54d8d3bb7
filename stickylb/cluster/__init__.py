"""What balancers know, and how they come to know the same. No I/O but the transport's."""
