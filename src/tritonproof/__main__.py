"""Lets `python -m tritonproof` run the command line."""

from tritonproof.cli.main import main

main()
