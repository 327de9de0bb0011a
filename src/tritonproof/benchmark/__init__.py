"""Put a model under load, and measure how it answers. docs/reference/bench.md has the method."""
