"""What the comparison with nnU-Net needs."""
