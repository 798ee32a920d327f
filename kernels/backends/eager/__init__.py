"""The back ends in plain torch, which run on any device."""
