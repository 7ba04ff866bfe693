"""From elements that may be anything to tensors of one type: what the TensorFlow and Keras adapters stand on."""
