"""The parts of the mutation benchmark, which `benchmarks.mutants` runs."""
