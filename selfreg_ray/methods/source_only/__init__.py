"""A classifier trained on the source images alone: the baseline of every adaptation."""
