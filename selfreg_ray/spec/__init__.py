"""From YAML to validated settings and ranges."""
