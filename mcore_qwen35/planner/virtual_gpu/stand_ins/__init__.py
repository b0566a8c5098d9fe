"""Plain torch in place of compiled kernels. Each follows the C++ of Transformer Engine 2.20, apex or torch."""
