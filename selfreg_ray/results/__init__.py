"""A run as read from its records: ranking, the verdict and the audit."""
