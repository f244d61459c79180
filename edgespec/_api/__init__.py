"""What programs call and get back: the clients, their arguments, streams and replies."""
