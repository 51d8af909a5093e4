"""Converts what earlier releases stored. A backend's old layout is in its own ``old_formats``."""
