"""Attention Compare's measurements, and what is made of them."""
