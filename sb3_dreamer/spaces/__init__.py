"""Translation between Gymnasium spaces and the tensors that the networks use."""
