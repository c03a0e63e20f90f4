"""From a workload file, a caller's function or a script to a `Program` and its inputs."""
