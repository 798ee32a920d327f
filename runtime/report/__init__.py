"""What a run counts and times, and the report that it makes of that."""
