"""Chat platforms and other libraries. Each module needs only its own extra."""
