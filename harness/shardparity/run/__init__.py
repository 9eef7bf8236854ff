"""From settings to results, in the main process. No torch."""
