"""Converting arbitrary elements to tensors of one spec, for the TensorFlow and Keras adapters."""
