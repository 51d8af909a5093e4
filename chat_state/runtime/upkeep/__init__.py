"""What operators and schedules do: failed turns, erasure, export, status and sweeps."""
