"""What a segment is made of: nodes, sizes, tensor calls and the loops they become."""
