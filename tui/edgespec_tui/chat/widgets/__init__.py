"""The parts of the chat screen, and its dialogs."""
