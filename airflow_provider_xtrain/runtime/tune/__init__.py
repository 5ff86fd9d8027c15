"""Running a sweep with Ray Tune, and restoring it without loss."""
