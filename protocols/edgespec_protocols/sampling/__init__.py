"""How a token is picked, in the same way on the device and on the verifier."""
