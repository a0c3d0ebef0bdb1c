"""The self-configuring U-Net, from files to scores."""
