"""What all device code builds on: traced values, PTX, pipelines, and the graph that printed code makes."""
