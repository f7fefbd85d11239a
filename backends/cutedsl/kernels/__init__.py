"""The kernels that printed code instantiates. Each puts the parts from the other folders together."""
