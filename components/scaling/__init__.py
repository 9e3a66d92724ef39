"""Curve fits and forecasts. Nothing here imports torch, Prefect or MLflow."""
