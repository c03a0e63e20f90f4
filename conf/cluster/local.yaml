# This machine: its GPUs if it has any, else virtual CPU devices.
kind: local
platform: auto
env: {}
max_retries: 3
startup_timeout_s: 120
