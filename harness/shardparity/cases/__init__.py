"""What is to be tested: models, checks, cases and their shares among CI jobs. No torch."""
