"""Give a recorded pass again, when nothing that could change a `check` has changed."""
