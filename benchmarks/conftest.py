import os

# Before NumPy loads: these would hold its BLAS to an older, slower kernel.
for name in "OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE":
    os.environ.pop(name, None)
