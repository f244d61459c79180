"""One module for each command, with a `main` that takes its flags, and the set-up they share."""
