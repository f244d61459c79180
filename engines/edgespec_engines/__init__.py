"""Models behind one interface that serves drafting and verifying alike."""
