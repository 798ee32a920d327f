"""The `attention-patch` command."""
