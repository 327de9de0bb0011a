"""Read examples from files, folders and data sets, as records that know where they came from."""
