"""What is read from and written to disk. Nothing here imports the model code."""
