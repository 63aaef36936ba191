"""For pytest: timings to compare with an earlier run, and the tests of the harness."""
