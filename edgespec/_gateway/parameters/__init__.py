"""What all APIs share in reading a request's body."""
