"""Real balancers, backends and clients on loopback. tests/conftest.py offers them as fixtures."""
