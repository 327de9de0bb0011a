"""One report, and the ways to show it: terminal, JSON, JUnit and HTML."""
