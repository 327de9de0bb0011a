"""The task of a deployment of which nothing is known but its signature."""
