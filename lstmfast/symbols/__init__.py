"""Writing a model as calls on symbols, and keeping those calls as a list of nodes."""
