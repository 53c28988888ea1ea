"""The detection Transformer (Carion et al., 2020), and the ResNet that it looks through."""
