"""Running a training in this process, with no cluster, for `xtrain run --local` and for tests."""
