"""A structure-aware fuzzer of everything that reads a user's file. See `--help`."""
