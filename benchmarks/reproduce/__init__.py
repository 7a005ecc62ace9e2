"""Reproduce the paper (Li, Tian, Song and Tao, 2015) and the dirty-model poster."""
