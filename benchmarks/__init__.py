"""``make bench``. Each module but ``timing``, ``floor`` and ``chart`` is a section of the report."""
