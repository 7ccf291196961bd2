"""Runs the agent's components, and gives them ways to report on themselves."""
