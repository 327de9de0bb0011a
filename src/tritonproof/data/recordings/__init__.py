"""Requests that were recorded in a deployment's own tensor names, as the data of a run."""
