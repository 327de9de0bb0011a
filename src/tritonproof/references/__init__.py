"""What a served model must equal."""
