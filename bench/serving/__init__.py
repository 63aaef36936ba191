"""Commands that measure a model as a server runs it."""
