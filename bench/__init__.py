"""Measures stickylb beside other proxies. See `python -m bench --help`."""
