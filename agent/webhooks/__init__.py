"""The HTTPS server for admission webhooks."""
