"""Any torch.nn.Module, with example inputs."""
