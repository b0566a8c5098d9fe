"""Finds a source's files and reads their rows, whatever they hold."""
