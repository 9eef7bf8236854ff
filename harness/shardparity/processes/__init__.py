"""Worker processes as the main process sees them: pools, launchers, leases and post-mortems. No torch."""
