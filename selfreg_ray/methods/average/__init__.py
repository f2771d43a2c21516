"""The last step of a search that exports the mean of its best classifiers."""
