"""Other languages to `epi`."""
