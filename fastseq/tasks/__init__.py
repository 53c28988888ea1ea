"""The tasks behind the commands, such as translation and speech recognition, each in its own package."""
