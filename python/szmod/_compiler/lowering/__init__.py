"""Translates the entries of a tape into IR nodes."""
