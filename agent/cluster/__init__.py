"""The client for the API server: credentials, kinds, records and requests."""
