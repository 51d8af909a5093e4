"""``make bench``. ``__main__`` names the modules that are sections of the report."""
