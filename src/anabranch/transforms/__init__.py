"""The function transforms that users call. Each is plain PyTorch code, which capture interprets like their own."""
