"""What the device and the verifier agree on. No sockets, clocks or models live here."""
