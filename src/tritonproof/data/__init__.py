"""Examples come in one way: any source becomes records that know where they came from."""
