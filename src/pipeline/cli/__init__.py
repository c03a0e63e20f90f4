"""Verbs, argument handling and terminal output."""
