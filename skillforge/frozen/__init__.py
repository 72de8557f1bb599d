"""Skills without training: writing a first library, and improving one, for a frozen agent."""
