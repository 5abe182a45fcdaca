"""What turns kernels into machine code and launches them."""
