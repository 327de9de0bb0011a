"""The command line: flags in, a few lines and an exit code out."""
