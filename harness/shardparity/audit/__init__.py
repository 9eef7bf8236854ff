"""Records a training script, and judges its steps.

This package is copied into the script's own environment, under another name. So its imports are relative, it needs
nothing but torch and cloudpickle, and it keeps to Python 3.10.
"""
