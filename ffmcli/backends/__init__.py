"""Where a model trains. A back end owns the weights during training."""
