"""Builds, caches and runs programs, and holds the vmap fallback."""
