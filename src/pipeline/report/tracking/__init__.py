"""Sweeps in MLflow. Importing this package does not import MLflow."""

from pipeline.report.tracking.errors import TrackingError
from pipeline.report.tracking.store import prepare
from pipeline.report.tracking.sweep import Logged, log_sweep
from pipeline.report.tracking.uris import absolute_uri, without_passwords

__all__ = ["Logged", "TrackingError", "absolute_uri", "log_sweep", "prepare", "without_passwords"]
