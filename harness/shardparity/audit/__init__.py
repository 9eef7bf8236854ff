"""Records a training script, and judges its steps.

This package is copied into the script's own environment, under another name. So its imports are relative, it needs
nothing but torch and cloudpickle, and it keeps to Python 3.10.

`recorder/` wraps module calls, backward passes, clipping and optimizer steps, and `judge.py` replays them. The recorder
keeps the gradient that arrives at each output, so the replay needs no knowledge of the loss. The unsplit model is a
pickle of the live one without its wrappers (`copying.py`), which also works for a model that was never whole.
"""
