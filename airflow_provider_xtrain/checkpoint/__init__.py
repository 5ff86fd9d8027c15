"""A checkpoint's files: uploading them, reading them back verified, and which ones stay. No Ray, no torch."""
