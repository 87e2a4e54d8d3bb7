from tests.harness.namespaces import network

__all__ = ["network"]
