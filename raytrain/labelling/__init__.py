"""Choosing texts to label, and what lies behind the page on which experts label them.

Only `suggest` and `creation` load a model. The rest runs in the console, which never imports torch.
"""
