"""The device model, the bus and the supervisor, and the small tools that every layer shares."""
