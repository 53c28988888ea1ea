"""The detection Transformer (Carion et al., 2020), and its ResNet backbone."""
