"""Real balancers and backends under a seeded schedule of faults. See docs/guarantees.md."""
