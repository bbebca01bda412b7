"""The driver, with its progress bar, checkpoint, journal and stored formats."""
