"""The failures that we raise. Callers handle `InputError`, `SearchError` and `OSError`."""


class InputError(Exception):
    """The spec, data or arguments are wrong. The message says what to change."""


class SearchError(Exception):
    """A search or an export ran and has no usable result."""


class Damaged(InputError):
    """A file that we stored is missing or cut. The message names it."""


class Outage(OSError):
    """The storage or the data cannot be reached, or a disk is full. It may pass."""


class Denied(PermissionError):
    """The storage has refused our credentials, which no retry will change."""


class SickNode(Exception):
    """This machine cannot train any configuration."""


class Stranded(SearchError):
    """The surroundings kept a search from its end. `resume` goes on with it."""
