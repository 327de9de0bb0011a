"""Read the numbers and strings in scripts and settings. Nothing here runs what it reads."""
