"""Records the torch ops of one call of an objective on a tape."""
