"""What runs in each rank: place, compile, inspect, verify, time. Imports neither Hydra nor MLflow."""
