"""A site's end of the connection to the coordinator: gRPC with TLS."""
