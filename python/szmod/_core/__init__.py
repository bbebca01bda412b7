"""What all other packages share: variables, bounds, settings, requests and validation."""
