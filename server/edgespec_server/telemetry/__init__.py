"""What the daemon tells its operator: metrics and logs."""
