"""The verifier: it decodes the target model, and checks drafts along the way."""
