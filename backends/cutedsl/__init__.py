"""Device code in CuTeDSL. Only the build process and printed kernels import `cutlass`."""
