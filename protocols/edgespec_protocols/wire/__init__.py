"""What travels between device and verifier: messages, their bytes, and their legal order."""
