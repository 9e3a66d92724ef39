"""Reading, cleaning, splitting and decontaminating problems."""
