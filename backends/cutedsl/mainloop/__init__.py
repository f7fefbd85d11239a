"""What brings a GEMM as far as its accumulators: tile schedulers, operand loads and MMAs."""
