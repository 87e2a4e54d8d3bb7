"""Whether a backend is alive: probes, opinions and the verdict. Only probes do I/O."""
