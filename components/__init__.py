"""The library behind the flows. It never imports Prefect; docs/architecture.md describes its layers."""
