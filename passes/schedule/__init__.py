"""The passes that choose each kernel's schedule, and one package for each generation of mainloop."""
