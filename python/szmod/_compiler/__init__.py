"""Turns traced torch code into objectives that recompute only what a probe changes."""
