"""What the pack knows about each model."""
