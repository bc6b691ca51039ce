"""How a journal is stored: append-only records, a summary of each run, and who may write. All SQL is here."""
