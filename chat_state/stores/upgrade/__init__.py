"""Brings what earlier releases stored to today's format. Nothing else reads an old one."""
