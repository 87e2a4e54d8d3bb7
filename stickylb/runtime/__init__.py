"""The control process and its workers: the wiring of the other layers."""
