"""Benchmarks of lstmfast; docs/benchmarks.md has the commands and the method."""
