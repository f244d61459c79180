"""Draft heads: small networks that guess on from the target's hidden states, on the verifier."""
