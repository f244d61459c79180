"""An emulated network link, for the benchmarks and the simulator."""
