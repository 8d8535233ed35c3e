"""A site as a service: its checks, its connection, its health and its state folder."""
