"""Tensor parallelism.

Weights are DTensors, and activations are plain tensors. Each module runs its own `forward`, with this
rank's part of its weights and head counts swapped in for the length of the call. A *policy* declares the
parts. A module with the policy that fits it is a *block*.
"""
