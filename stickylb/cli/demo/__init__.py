"""`stickylb demo`: a cluster of real processes on loopback, and a tour that measures it."""
