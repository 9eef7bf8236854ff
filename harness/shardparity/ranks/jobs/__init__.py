"""What worker processes are asked to do."""
