"""What came of it: results, run files, expectations and resuming. No torch."""
