"""What controllers are built from: informers, work queues, Leases, Events and manifests."""
