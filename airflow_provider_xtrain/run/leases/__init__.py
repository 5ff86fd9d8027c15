"""The files through which a live job and its watchers learn of each other."""
