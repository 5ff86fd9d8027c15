"""The job that `xtrain check` submits."""
