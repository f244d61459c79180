"""What a client starts and owns: its threads, its draft model, and any embedded verifier."""
