"""Takes idle capacity back from batch pods when the main workload needs it."""
