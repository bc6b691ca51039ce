"""The journal: append-only records, a summary of each run, and who may write. It knows no provider."""
