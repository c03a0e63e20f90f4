"""The engine in the caller's own process: `pipeline.check` and `pipeline.plan`."""
