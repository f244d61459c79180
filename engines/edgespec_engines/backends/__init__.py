"""One implementation of `Engine` in each folder."""
