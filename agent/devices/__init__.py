"""The device model, the `Plugin` protocol, and the account of what each device has free."""
