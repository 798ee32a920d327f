"""What judges and times the kernels. It imports nothing of the library, so it cannot share its mistakes."""
