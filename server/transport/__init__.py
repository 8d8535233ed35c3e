"""The coordinator's end of the connection to the sites: gRPC with TLS."""
