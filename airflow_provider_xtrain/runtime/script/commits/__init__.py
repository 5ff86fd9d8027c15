"""The worker's side of a script: it pauses all ranks when a save is over, and commits the working folder."""
