"""Inputs that suit each task, made awkward on purpose. One module a modality."""
