"""What several kinds of process on the cluster need."""
