"""What a study says: its curves, analyses, report and MLflow runs."""
