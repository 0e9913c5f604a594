"""What operators see of a process: probes, metrics and traces. Each module is imported only where it is used."""
