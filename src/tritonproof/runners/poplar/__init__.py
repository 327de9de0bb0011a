"""The Poplar SDK, which is only ever spoken to through a worker under its own Python."""
