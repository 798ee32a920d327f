"""Forecasts some of a sampler's steps from the others, so that the model runs less often."""
