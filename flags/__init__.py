"""The absl flags of the reference trainer. They import nothing heavy: the launcher reads them."""
