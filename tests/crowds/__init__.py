"""Many conversations at once: async turns, connections, tenants and outages."""
