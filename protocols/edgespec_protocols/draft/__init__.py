"""The draft tree and the sources that grow it, as both the device and the verifier use them."""
