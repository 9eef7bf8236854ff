"""Other libraries' parallelism on the public protocol. An adapter never repairs or hides its subject's faults."""
