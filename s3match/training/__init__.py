"""Label-free training. Inference never imports this package."""
