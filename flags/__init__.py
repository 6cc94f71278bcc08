"""The reference trainer's absl flags. The launcher imports them, so they import nothing heavy."""
