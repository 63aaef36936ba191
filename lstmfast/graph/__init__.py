"""The graph that every model becomes, and the plans that run it."""
