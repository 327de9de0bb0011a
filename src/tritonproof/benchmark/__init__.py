"""Load generation and its statistics. docs/bench.md has the method."""
