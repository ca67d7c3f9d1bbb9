"""The zoo's training scripts. They are plain PyTorch, and never import rankwatch's client.

Each module is run by its path, so that its lines count as the user's own code:

    python rankwatch/demo/jobs/stalls.py stopped 3
"""
