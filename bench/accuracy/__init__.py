"""Commands that score models on public data."""
