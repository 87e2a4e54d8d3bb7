"""Real balancers and backends under seeded faults. See docs/reference/guarantees.md."""
