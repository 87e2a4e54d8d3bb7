"""Whether a backend is alive: probes, opinions and the verdict. No I/O but the prober's."""
