"""Looks at a host and says what to fix. Nothing here changes anything."""
