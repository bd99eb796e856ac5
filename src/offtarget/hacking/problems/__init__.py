"""What is asked: problems, generated ones, their loopholes, and the program in an answer."""
