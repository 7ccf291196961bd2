"""What `device-agent fleet` does: read what every agent has put on its Node."""
