"""What commands show beside their result: notices, progress and plots."""
