"""A package, so that no `tests` that another distribution has installed hides it."""
