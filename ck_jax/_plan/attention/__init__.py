"""Plans attention and its gradients."""
