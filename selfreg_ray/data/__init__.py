"""From files to batches: readers, the decoded cache and batched augmentation."""
