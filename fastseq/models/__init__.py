"""Models built from layers. Each family has its own module or package, and imports no other family."""
