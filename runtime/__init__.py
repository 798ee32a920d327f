"""A sampling run, whatever the host: its settings, its schedule, its sparse state and its tallies."""
