"""What a cell is made of: its wiring, activations, first weights and integer matrices."""
