"""One reply on the verifier: its prompt, the tokens that it accepts, and its text."""
