"""The driver's child process, which runs Ray Train's or Ray Tune's control loop and a watchdog."""
