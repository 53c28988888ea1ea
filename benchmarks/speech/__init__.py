"""Transcribing a long recording, from the file to timed text."""
