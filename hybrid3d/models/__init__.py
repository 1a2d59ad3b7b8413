"""Model families as tables of tensors, and the pieces that each rank holds of them."""
