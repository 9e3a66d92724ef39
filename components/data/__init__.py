"""Problems: reading, cleaning, splitting and prompting."""
