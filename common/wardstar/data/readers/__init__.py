"""Readers for table files, and parsers for their values."""
