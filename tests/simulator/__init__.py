"""A cluster in virtual time. It runs the production state machines, and only models their I/O.

Everything random comes from one seed, so a run can be repeated exactly.
"""

from tests.simulator.cluster import Cluster, pool

__all__ = ["Cluster", "pool"]
