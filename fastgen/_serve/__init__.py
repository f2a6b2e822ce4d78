"""One engine behind HTTP and ZeroMQ."""
