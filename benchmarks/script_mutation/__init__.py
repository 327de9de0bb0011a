"""The parts of the benchmark that mutates the scripts of ensembles."""
