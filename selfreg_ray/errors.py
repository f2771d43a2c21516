"""The two failures that callers are expected to handle."""


class InputError(Exception):
    """The spec, data or arguments are wrong. The message says what to change."""


class SearchError(Exception):
    """A search or an export ran and has no usable result."""
