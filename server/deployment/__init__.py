"""The coordinator as a service: kits, its processes, and the queue of studies."""
