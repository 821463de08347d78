"""The programs that run as ranks and time the calls. Contenders start them as processes.

They import `harness`, and take labels and model sizes from `scenarios`. No other folder imports
them, so only the ranks need NumPy and torch.
"""
