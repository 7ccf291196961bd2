"""Tells the scheduler which devices claims can have."""
