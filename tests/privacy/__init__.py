"""Erasure, export and encryption, judged by what lies in the store."""
