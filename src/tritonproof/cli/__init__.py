"""The command line turns flags into calls of the API, and results into text and an exit code."""
