"""One folder for each job that a command does."""
