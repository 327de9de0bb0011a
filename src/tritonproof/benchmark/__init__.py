"""Put a model under load, and measure how it answers. docs/bench.md has the method."""
