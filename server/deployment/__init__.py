"""The coordinator as a service: kits, the link to the sites, and the queue of studies."""
