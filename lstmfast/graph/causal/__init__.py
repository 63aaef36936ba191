"""From the graph of a whole clip to that of a chunk with a state. docs/plans.md explains it."""
