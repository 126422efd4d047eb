"""Environment defaults for MMEngine's `MLflowVisBackend`."""

import os


def set_mlflow_defaults() -> None:
    """Call it before MLflow is imported. Variables that the user has set are kept."""
    os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
    # Without `tracking_uri`, MMEngine logs to a local file store, for which MLflow 3 requires this opt-in.
    os.environ.setdefault("MLFLOW_ALLOW_FILE_STORE", "true")
