"""Compiling snapshots. All that can be worked out once is worked out here, and not in a worker."""
