"""Fast starts: Ray's workers are forked from one process on each node that has imported Ray and torch.

    raylet ── launcher ┄┄ socket ┄┄ server ── monitor ── worker

Ray starts the launcher in place of Python, as the job's `py_executable`. It passes signals on to the worker, and ends
as the worker does. The monitor tells it the exit code, and kills the worker if the launcher dies. Workers do not depend
on the server, which ends with the job: Ray's detached actors, which other jobs share, must outlive it.
"""
