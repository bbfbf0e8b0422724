"""PyTorch's tape inside a call: `backward()`, `.grad`, and what a training step leaves behind.

`tape` replays the graph so far, to find the leaves that a tensor leads back to. `backward` asks autodiff for their
gradients, and `variables` keeps each `.grad` as a slot of the heap. Once the graph is whole, `ending` checks what was
assumed of loops that were still open, and says what the caller must do to the results.
"""
