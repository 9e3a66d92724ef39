"""The plain library under the flows. Nothing here imports Prefect."""
