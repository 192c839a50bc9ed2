"""Pure functions from a problem and an architecture to kernel launches. May import `_programs`."""
