"""What was asked for: a checked call, its blocks and its operands."""
