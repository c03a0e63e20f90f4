"""Config, grid, records and the sweep folder. Imports neither JAX nor MLflow."""
