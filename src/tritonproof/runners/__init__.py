"""Run torch and poptorch models, and ask the engines that generate text."""
