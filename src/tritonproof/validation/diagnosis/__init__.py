"""After a failure: which stage broke, what triggers it, and the smallest case that shows it."""
