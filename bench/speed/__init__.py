"""Commands that time one feature more closely than `bench wide` does."""
