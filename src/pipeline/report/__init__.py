"""Views of a sweep's results: CSV, plots, HTML and MLflow."""
