"""What runs in the models' processes. Nothing here imports the server's side."""
