"""The calculation: each plugin is a pure function from `Inputs` to an `Offer`."""
