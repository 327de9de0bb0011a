"""Ensembles as a platform team writes them by hand, and the faults that their scripts get."""
