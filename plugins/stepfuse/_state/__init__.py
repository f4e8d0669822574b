"""Where weights and state are kept, how they are loaded and stored, and their saved form."""
