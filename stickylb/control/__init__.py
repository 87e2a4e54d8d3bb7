"""The control process: configuration, probes, gossip and the workers' snapshots."""
