"""PyTorch's training tools on allfold, with a process for each rank."""
