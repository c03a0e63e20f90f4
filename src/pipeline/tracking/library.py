"""Importing MLflow: quietly, and without calls home."""

import importlib
import logging
import os
import warnings

_SETTINGS = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_MODEL_CATALOG_URI": "",
    "MLFLOW_CONFIGURE_LOGGING": "false",
    "MLFLOW_DISABLE_AGENT_HINT": "true",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    # MLflow's own retries last minutes, and can create a run twice without telling.
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",
}


def load_mlflow() -> None:
    """Call this before any other import of MLflow."""
    os.environ.update(_SETTINGS)
    for name in ("mlflow", "alembic", "urllib3"):
        logger = logging.getLogger(name)
        logger.handlers, logger.propagate = [logging.NullHandler()], False
    # MLflow's use of its dependencies is nothing that our users can mend.
    warnings.filterwarnings("ignore", module=r"(mlflow|sqlalchemy|alembic)(\.|$)")
    importlib.import_module("mlflow")


def mlflow_environment() -> dict[str, str]:
    """For MLflow's own commands."""
    return os.environ | _SETTINGS
