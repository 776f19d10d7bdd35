"""Memory estimates, spilling and timers."""
