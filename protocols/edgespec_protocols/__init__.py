"""What the device and the verifier share. No sockets, clocks or models live here."""
