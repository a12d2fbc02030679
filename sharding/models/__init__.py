"""A model on its way from files to ranks and back: loading, placing, running, streaming and saving."""
