"""What changes over a sampler's run: each step's share of exact work, and the token orders that are kept."""
