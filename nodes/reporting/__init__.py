"""What ran and what went wrong, and how the user is told."""
