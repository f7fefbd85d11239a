"""What every dialect is made of: sizes, types, indices, attributes, op classes and diagnostics."""
