from tests.harness.dns import dns
from tests.harness.namespaces import network

__all__ = ["dns", "network"]
