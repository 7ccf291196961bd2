"""All talk with the API server: client, informers, work queue, Events, Leases and webhooks."""
