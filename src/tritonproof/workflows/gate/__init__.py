"""`validate --all`: one verdict for every model of a repository."""
