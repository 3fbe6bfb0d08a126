"""What an operator does and sees, whether in the admin or in a terminal."""
