"""Run generated code where it can harm nothing."""
