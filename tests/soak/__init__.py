"""Random faults on a real node, and what must hold after each. docs/soak.md has the method."""
