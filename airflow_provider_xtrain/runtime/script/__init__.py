"""Running a user's script, or a function without a cluster, in a process that is not one of Ray's workers."""
