"""One module for each stage. Each is judged from the recorded values of the stage before it."""
