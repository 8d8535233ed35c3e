"""A site as a service: its checks, its data and backbone, and its state folder."""
