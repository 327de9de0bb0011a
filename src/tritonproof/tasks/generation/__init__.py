"""Tasks that go from prompts to generated text."""
