"""What a user looks at: the status, TensorBoard and the report."""
