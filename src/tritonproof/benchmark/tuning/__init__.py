"""Search for the config that serves the most under a latency bound."""
