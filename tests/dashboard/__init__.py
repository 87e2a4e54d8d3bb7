"""A package, so that its browser and balancer end with its last test."""
