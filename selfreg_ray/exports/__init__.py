"""Writing a model, loading it and using it."""
