"""Recorded terms as return values, for `torch.export`, FX and `torch.func`."""
