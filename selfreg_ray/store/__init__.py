"""A run's folder, on any file system that fsspec reaches."""
