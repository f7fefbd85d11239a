"""The SM80 multistage mainloop: `cp.async` and `mma.sync`."""
