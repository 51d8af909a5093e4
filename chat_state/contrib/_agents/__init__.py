"""What the modules for agent frameworks share: history, steps, approvals and errors."""
