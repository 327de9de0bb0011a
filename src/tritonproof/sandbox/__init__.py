"""Run generated code in a sandbox, away from the user's files and the network."""
