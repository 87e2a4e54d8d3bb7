"""The two processes, control and the worker: wiring only."""
