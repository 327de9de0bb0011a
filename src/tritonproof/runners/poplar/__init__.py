"""Use the Poplar SDK, always through a worker that runs under the SDK's own Python."""
