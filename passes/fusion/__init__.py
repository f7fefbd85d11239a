"""The passes that decide what fuses, from plain `epi` to `epi.kernel` regions."""
