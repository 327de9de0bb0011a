"""These programs run beside Triton or inside it. None of them imports tritonproof."""
