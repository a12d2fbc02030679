"""A model on its way from files to ranks: loading, LoRA, precision, placement and forward passes."""
