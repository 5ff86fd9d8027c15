"""Running a Ray program, the task's `ray_script`, with each of its `fit()` calls as a stage of the run."""
