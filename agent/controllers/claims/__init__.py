"""Prepares ResourceClaims, and keeps the account of what they hold."""
