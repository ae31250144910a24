"""What an operator does to a name from outside its pod."""
